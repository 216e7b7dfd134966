"""Decides which tokens each step computes, within one budget and the cache's blocks."""

from collections import deque

from octavo.engine.blocks import BlockPool
from octavo.engine.interfaces import Chunk
from octavo.engine.sequence import Sequence

SCORED_ROWS = 64  # of prompts in a step: each takes a whole row of logits


class Scheduler:
    def __init__(self, block_tokens: int, block_count: int, max_running: int) -> None:
        self.pool = BlockPool(block_count)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._block_tokens, self._max_running = block_tokens, max_running

    def make_room(self) -> None:
        """Settles which sequences run in this step."""
        if self._grow():
            self._admit()

    def schedule(self, budget: int) -> list[tuple[Sequence, Chunk]]:
        runs, scored_rows = [], SCORED_ROWS
        for sequence, share in self._share(budget):
            start = sequence.computed
            end = start + share
            if sequence.is_scoring:
                end = min(end, sequence.unscored + scored_rows)
                scored_rows -= max(0, end - sequence.unscored)
            if not self.extend(sequence, len(sequence.tokens) + len(sequence.drafts)):
                sequence.drafts = []
            tokens = sequence.tokens[start:end] + sequence.drafts[: max(0, share - sequence.gap)]
            if tokens:
                wanted = range(sequence.first_needed - start, len(tokens))
                runs.append((sequence, Chunk(tokens, start, sequence.blocks, wanted)))
        return runs

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Record tokens as computed, and offer the blocks that they fill to other sequences."""
        for block in range(sequence.computed // self._block_tokens, computed // self._block_tokens):
            self.pool.publish(sequence.blocks[block], sequence.prefix(block))
        sequence.computed = computed

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.drafts, sequence.computed = [], [], 0

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Gives it blocks for so many tokens, if that many are free."""
        if (missing := self._blocks_for(tokens) - len(sequence.blocks)) <= 0:
            return True
        sequence.blocks += (blocks := self.pool.take(missing)) or []
        return blocks is not None

    def _grow(self) -> bool:
        """Give running sequences room, at the newest ones' cost. Returns whether there was room."""
        before = self.preemptions
        for sequence in list(self.running):
            while sequence.blocks and not self.extend(sequence, len(sequence.tokens)):
                self.remove(newest := self.running[-1])
                self.waiting.appendleft(newest)
                self.preemptions += 1
        return self.preemptions == before

    def _admit(self) -> None:
        deferred: list[Sequence] = []
        while self.waiting and len(self.running) + len(deferred) < self._max_running:
            sequence = self.waiting[0]
            reusable = sequence.first_needed // self._block_tokens
            found = self.pool.find(map(sequence.prefix, range(reusable)))
            if len(found) < reusable and self._is_coming(sequence.prefix(len(found)), len(found)):
                deferred.append(self.waiting.popleft())
                continue
            blocks = self.pool.take(self._blocks_for(len(sequence.tokens)) - len(found), found)
            if blocks is None:
                break
            sequence.blocks, sequence.computed = blocks, len(found) * self._block_tokens
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
            self.running.append(self.waiting.popleft())
        self.waiting.extendleft(reversed(deferred))

    def _is_coming(self, prefix: bytes, block: int) -> bool:
        """Whether a running sequence is about to compute this very block."""
        end = (block + 1) * self._block_tokens
        return any(
            other.computed < end <= len(other.tokens) and other.prefix(block) == prefix
            for other in self.running
        )

    def _share(self, budget: int) -> list[tuple[Sequence, int]]:
        """Decoding comes first. Of the rest, the oldest prompt gets half, so that long ones finish,
        and then the shortest go first, so that they never wait for a long one. Only one of under
        half its length passes the oldest: two that took turns would both end late."""
        decoding = [sequence for sequence in self.running if sequence.gap == 1]
        prefilling = [sequence for sequence in self.running if sequence.gap > 1]
        shares = dict.fromkeys(decoding[:budget], 1)
        budget -= len(shares)
        if prefilling:
            shares[prefilling[0]] = min(prefilling[0].gap, (budget + 1) // 2)
            budget -= shares[prefilling[0]]
        for sequence in sorted(prefilling, key=lambda s: s.gap / (1 + (s in shares))) + decoding:
            given = shares.get(sequence, 0)
            more = min(budget, sequence.gap + len(sequence.drafts) - given)
            shares[sequence] = given + more
            budget -= more
        return [(sequence, share) for sequence, share in shares.items() if share]
