"""One model's block tables: prefix hits, reserving, committing and freeing, for all its groups."""

from collections.abc import Collection

import numpy as np

from octavo.engine.cache.groups import most_blocks
from octavo.engine.cache.pool import BlockPool
from octavo.engine.cache.states import (
    SNAPSHOT_SPACING,
    BlockHash,
    SequenceStates,
    StateCache,
    likely_branches,
)
from octavo.engine.interfaces import Chunk, Executor


class BlockTable:
    """One sequence's blocks in one model's cache."""

    def __init__(self, groups: int, block_hash: BlockHash) -> None:
        self.block_hash = block_hash
        self.computed = 0  # tokens that are final, and in the cache
        self.ids = np.zeros((groups, 0), np.int32)  # [groups, blocks], of use only where held
        self.held = [range(0)] * groups
        self.states: SequenceStates | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.held)) + (len(self.states.blocks()) if self.states else 0)

    def blocks(self) -> list[int]:
        """Last ones first, which is the order to evict in: they are useless without the others."""
        places = [(index, group) for group, held in enumerate(self.held) for index in held]
        return [int(self.ids[group, index]) for index, group in sorted(places, reverse=True)]


class CacheManager:
    def __init__(
        self, executor: Executor, step_tokens: int, message_ends: Collection[int] = ()
    ) -> None:
        """`message_ends` are the tokens that end a message in a conversation."""
        self.pool, self.block_tokens = BlockPool(executor.block_count), executor.block_tokens
        self._groups, self._step_tokens = executor.cache_groups, step_tokens
        self._recurrent, self._message_ends = executor.recurrent, message_ends
        self._states = StateCache(self.pool, self._recurrent, self.block_tokens)

    def most_blocks(self, tokens: int) -> int:
        paged = most_blocks(self._groups, tokens, self.block_tokens, self._step_tokens)
        return paged + self._recurrent.most_blocks

    def longest_hit(self, block_hash: BlockHash, most_tokens: int) -> int:
        """The most whole blocks from whose end every layer could go on."""
        hit = self._longest_paged_hit(block_hash, most_tokens)
        while self._recurrent and (snapshot := self._states.latest_snapshot(block_hash, hit)) < hit:
            hit = self._longest_paged_hit(block_hash, snapshot * self.block_tokens)
        return hit

    def _longest_paged_hit(self, block_hash: BlockHash, most_tokens: int) -> int:
        hit = most_tokens // self.block_tokens
        while True:
            needed = enumerate(self._held(hit * self.block_tokens, hit * self.block_tokens))
            keys = ((group, index) for group, held in needed for index in held)
            misses = (n for group, n in keys if (group, block_hash(n)) not in self.pool)
            # Any hit past a missing block, and short of this one, would need that block too.
            if (miss := next(misses, None)) is None:
                return hit
            hit = miss

    def open(self, block_hash: BlockHash, hit: int, tokens: int) -> BlockTable | int:
        """A table that starts after the `longest_hit`, or else how many free blocks that takes."""
        table = BlockTable(len(self._groups), block_hash)
        table.computed = hit * self.block_tokens
        wanted = self._held(table.computed, tokens)
        table.held = [range(held.start, hit) for held in wanted]
        table.ids = np.zeros((len(wanted), hit), np.int32)
        for group, held in enumerate(table.held):
            table.ids[group, held.start :] = [self.pool[group, block_hash(n)] for n in held]
        snapshot, found = self._states.snapshot(block_hash, hit), table.blocks()
        fresh = sum(map(len, wanted)) - len(found)
        fresh += self._recurrent.recent_blocks + self._recurrent.state_blocks
        if (cost := self.pool.cost(fresh, found + snapshot)) > self.pool.free:
            return cost
        self.pool.take(0, found + snapshot)
        if self._recurrent:
            table.states = self._states.open(block_hash, hit, snapshot)
        self.reserve(table, tokens)
        return table

    def mark_branches(self, table: BlockTable, prompt: list[int]) -> None:
        """Where later prompts may part from this one, and where it parts from an earlier one."""
        if table.states:
            fork = self._longest_paged_hit(table.block_hash, len(prompt) - 1) * self.block_tokens
            self._states.mark(table.states, [fork, *likely_branches(prompt, self._message_ends)])

    def promise(self, table: BlockTable, hit: int, shared: int) -> bool:
        """Whether the table will soon improve on the `hit` of a sequence that shares so many of
        its blocks. It takes a snapshot for that purpose, if need be."""
        if not table.states:
            return table.computed // self.block_tokens <= hit < shared
        fork = shared * self.block_tokens
        self._states.mark(table.states, [fork])
        return any(fork - SNAPSHOT_SPACING < mark <= fork for mark in table.states.marks)

    def reserve(self, table: BlockTable, tokens: int) -> bool:
        """Room for its next step, as a sequence of so many tokens, if enough blocks are free."""
        wanted = self._held(table.computed, tokens)
        missing = [
            range(held.stop, more.stop) for held, more in zip(table.held, wanted, strict=True)
        ]
        if sum(map(len, missing)) > self.pool.free:
            return False
        for group, new in enumerate(missing):
            if new:
                if new.stop > table.ids.shape[1]:
                    table.ids = np.pad(table.ids, ((0, 0), (0, new.stop)))
                table.ids[group, new.start : new.stop] = self.pool.take(len(new))
                table.held[group] = range(table.held[group].start, new.stop)
        return True

    def chunk(
        self, table: BlockTable, token_ids: list[int], past: int, wanted: range, known: int
    ) -> Chunk:
        """Which must then be computed. Tokens past the sequence's `known` ones are drafts."""
        settled = min(known, past + len(token_ids))
        plan = self._states.plan(table.states, settled) if table.states else None
        return Chunk(token_ids, past, table.ids, wanted, plan)

    def commit(self, table: BlockTable, computed: int) -> None:
        """Caches the blocks that are now full, and frees those that have left a window."""
        for index in range(table.computed // self.block_tokens, computed // self.block_tokens):
            for group, block in enumerate(table.ids[:, index].tolist()):
                self.pool.cache(block, (group, table.block_hash(index)))
        table.computed = computed
        if table.states:
            self._states.commit(table.states)
        for group, (held, kept) in enumerate(zip(table.held, self._held(computed, 0), strict=True)):
            if kept.start > held.start:
                self.pool.release(table.ids[group, held.start : kept.start].tolist())
                table.held[group] = range(kept.start, held.stop)

    def uncache(self, table: BlockTable) -> None:
        for block in table.blocks():
            self.pool.uncache(block)
        if table.states:
            self._states.uncache(table.states)

    def free(self, table: BlockTable) -> None:
        if table.states:  # first, since a snapshot is useless without the blocks
            self._states.free(table.states)
        self.pool.release(table.blocks())

    def _held(self, computed: int, tokens: int) -> list[range]:
        """For each group, in blocks."""
        spans = (group.held_tokens(computed, tokens, self._step_tokens) for group in self._groups)
        return [range(x.start // self.block_tokens, -(-x.stop // self.block_tokens)) for x in spans]
