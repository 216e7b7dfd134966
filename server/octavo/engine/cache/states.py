"""Recurrent states, and the snapshots of them from which a prefix can be reused.

A state cannot be cut back to a shorter prefix, and one is as large as thousands of tokens of KV
cache. So snapshots are taken only where a later prompt is likely to part from this one.
"""

import bisect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from octavo.engine.cache.groups import Recurrent
from octavo.engine.cache.pool import BlockPool
from octavo.engine.interfaces import Integers, StatePlan, Stop

BlockHash = Callable[[int], bytes]  # of a sequence, up to the end of a full block

SNAPSHOT_SPACING = 64  # fewer tokens than this are computed again rather than kept
_OPENER_TOKENS = 16  # of the reply, at a prompt's end: a template may write them otherwise later
_TRAIL = 2  # snapshots that follow a reply, whose end a client may cut or a template rewrite


@dataclass
class SequenceStates:
    """One sequence's."""

    block_hash: BlockHash
    recent_ids: Integers
    own_ids: Integers  # of the state that it overwrites as it goes
    latest: Stop
    borrowed: list[int]  # the blocks of the snapshot that it began from, until it has moved on
    snapshots: list[int]  # the positions of that one, or zero, and of those that it has left
    marks: list[int] = field(default_factory=list)  # where it is yet to leave one, in order
    trail: list[int] = field(default_factory=list)  # those left after the last mark, of late
    written: list[Stop] = field(default_factory=list)  # in this step

    def blocks(self) -> list[int]:
        owned = [self.recent_ids, self.own_ids, *(stop.block_ids for stop in self.written)]
        return [*self.borrowed, *np.concatenate(owned).tolist()]


def likely_branches(prompt: list[int], message_ends: Collection[int]) -> list[int]:
    """After the system prompt, before the last message, and before the reply's opening."""
    ends = (np.flatnonzero(np.isin(prompt, list(message_ends))) + 1).tolist()
    first = [end for end in ends if end >= SNAPSHOT_SPACING][:1]
    return [*first, *ends[-2:], len(prompt) - _OPENER_TOKENS]


class StateCache:
    def __init__(self, pool: BlockPool, size: Recurrent, block_tokens: int) -> None:
        self._pool, self._size, self._block_tokens = pool, size, block_tokens

    def latest_snapshot(self, block_hash: BlockHash, most_blocks: int) -> int:
        """Its position in blocks, or zero."""
        ends = range(most_blocks, 0, -1)
        return next((n for n in ends if all(k in self._pool for k in self._keys(block_hash, n))), 0)

    def snapshot(self, block_hash: BlockHash, hit: int) -> list[int]:
        return [self._pool[key] for key in self._keys(block_hash, hit)] if hit else []

    def open(self, block_hash: BlockHash, hit: int, snapshot: list[int]) -> SequenceStates:
        """The caller holds the `snapshot`'s blocks, and has seen that there is room."""
        recent, own = self._take(self._size.recent_blocks), self._take(self._size.state_blocks)
        latest = Stop(hit * self._block_tokens, np.array(snapshot, np.int32) if hit else own)
        return SequenceStates(block_hash, recent, own, latest, snapshot, [latest.position])

    def mark(self, states: SequenceStates, branches: Iterable[int]) -> None:
        """Asks for a snapshot at each of these positions, or shortly before it."""
        for branch in sorted(branches):
            position = branch // self._block_tokens * self._block_tokens
            earlier = [n for n in (*states.snapshots, *states.marks) if n <= position]
            if position > states.latest.position and position - max(earlier) >= SNAPSHOT_SPACING:
                bisect.insort(states.marks, position)

    def plan(self, states: SequenceStates, settled: int) -> StatePlan:
        """For a chunk that will be computed, after which `settled` tokens are not drafts."""
        source, end = states.latest, settled // self._block_tokens * self._block_tokens
        if (
            not states.marks
            and end - states.snapshots[-1] >= SNAPSHOT_SPACING
            and end > source.position
        ):
            states.marks.append(end)
            states.trail.append(end)
        while states.marks and states.marks[0] <= end:
            position = states.marks.pop(0)
            if self._pool.free >= self._size.state_blocks:
                states.written.append(Stop(position, self._take(self._size.state_blocks)))
        if end > source.position:
            states.latest = Stop(end, states.own_ids)
            return StatePlan(states.recent_ids, [source, *states.written, states.latest])
        return StatePlan(states.recent_ids, [source])

    def commit(self, states: SequenceStates) -> None:
        if states.latest.block_ids is states.own_ids:
            self._pool.release(states.borrowed)
            states.borrowed = []
        for stop in states.written:
            self._cache(states, stop)
            self._pool.release(stop.block_ids.tolist())
        states.written = []
        if len(states.trail) > _TRAIL:
            self._forget(states, states.trail.pop(0))

    def uncache(self, states: SequenceStates) -> None:
        for position in filter(None, states.snapshots):
            self._forget(states, position)
        states.latest = Stop(0, states.own_ids)

    def free(self, states: SequenceStates) -> None:
        """Its last state stays as a snapshot, for after a preemption."""
        if states.latest.position - states.snapshots[-1] >= SNAPSHOT_SPACING:
            self._cache(states, states.latest)
        self._pool.release(states.blocks())

    def _cache(self, states: SequenceStates, stop: Stop) -> None:
        keys = self._keys(states.block_hash, stop.position // self._block_tokens)
        for block, key in zip(stop.block_ids.tolist(), keys, strict=True):
            self._pool.cache(block, key)
        states.snapshots.append(stop.position)

    def _forget(self, states: SequenceStates, position: int) -> None:
        for key in self._keys(states.block_hash, position // self._block_tokens):
            if key in self._pool:
                self._pool.uncache(self._pool[key])

    def _keys(self, block_hash: BlockHash, blocks: int) -> Iterable[tuple[bytes, int]]:
        prefix = block_hash(blocks - 1)
        return ((prefix, part) for part in range(self._size.state_blocks))

    def _take(self, count: int) -> Integers:
        return np.array(self._pool.take(count), np.int32)
