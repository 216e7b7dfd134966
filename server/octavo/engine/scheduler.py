"""Decides which tokens each step computes, within one budget and the cache's blocks."""

import bisect
import itertools

from octavo.engine.cache.manager import BlockTable, CacheManager
from octavo.engine.interfaces import Chunk
from octavo.engine.sequence import Sequence

SCORED_ROWS = 64  # of prompts in a step: each takes a whole row of logits


class Scheduler:
    """Earlier sequences have the first claim on the cache. Later ones may use what they cannot."""

    def __init__(self, cache: CacheManager, max_running: int) -> None:
        self.waiting: list[Sequence] = []  # both in order of arrival
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._cache, self._max_running = cache, max_running
        self._arrivals: dict[Sequence, int] = {}
        self._numbers = itertools.count()
        self._last_costs: dict[Sequence, int] = {}  # in free blocks, of those that did not fit

    def add(self, sequence: Sequence) -> None:
        self._arrivals[sequence] = next(self._numbers)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._take_out(sequence)
        del self._arrivals[sequence]
        self._last_costs.pop(sequence, None)

    def make_room(self) -> None:
        """Settles which sequences run in this step."""
        if self._grow():
            self._admit()

    def schedule(self, budget: int) -> list[tuple[Sequence, Chunk]]:
        chunks, scored_rows = [], SCORED_ROWS
        for sequence, share in self._share(budget):
            assert sequence.table
            start = sequence.computed
            end = start + share
            if sequence.is_scoring:
                end = min(end, sequence.unscored + scored_rows)
                scored_rows -= max(0, end - sequence.unscored)
            drafts = sequence.drafts[: max(0, share - sequence.uncomputed)]
            if drafts and not self._cache.reserve(
                sequence.table, len(sequence.tokens) + len(drafts)
            ):
                drafts = []
            sequence.drafts = drafts
            if tokens := sequence.tokens[start:end] + drafts:
                wanted = range(sequence.first_needed - start, len(tokens))
                known = len(sequence.tokens)
                chunk = self._cache.chunk(sequence.table, tokens, start, wanted, known)
                chunks.append((sequence, chunk))
        return chunks

    def _take_out(self, sequence: Sequence) -> None:
        (self.running if sequence.table else self.waiting).remove(sequence)
        if sequence.table:
            self._cache.free(sequence.table)
        sequence.table, sequence.drafts = None, []

    def _preempt_newest(self) -> None:
        self._take_out(newest := self.running[-1])
        bisect.insort(self.waiting, newest, key=self._arrivals.__getitem__)
        self.preemptions += 1

    def _grow(self) -> bool:
        """Give running sequences room, at the newest ones' cost. Returns whether there was room."""
        before = self.preemptions
        for sequence in list(self.running):
            while sequence.table and not self._cache.reserve(sequence.table, len(sequence.tokens)):
                self._preempt_newest()
        return self.preemptions == before

    def _admit(self) -> None:
        places, is_first = self._max_running, True
        for sequence in list(self.waiting):
            if len(self.running) >= places:
                break
            # Looking up a long queue's prefixes in every step would slow the steps.
            if not is_first and self._last_costs.get(sequence, 0) > self._cache.pool.free:
                continue
            hit = self._cache.longest_hit(sequence.block_hash, sequence.first_needed)
            if self._is_coming(sequence, hit):
                places -= 1
                continue
            while not self._start(sequence, hit) and is_first and self._is_displaced(sequence):
                self._preempt_newest()
            is_first &= bool(sequence.table)

    def _start(self, sequence: Sequence, hit: int) -> bool:
        opened = self._cache.open(sequence.block_hash, hit, len(sequence.tokens))
        if not isinstance(opened, BlockTable):
            self._last_costs[sequence] = opened
            return False
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=self._arrivals.__getitem__)
        sequence.table = opened
        self._cache.mark_branches(opened, sequence.tokens[: sequence.prompt_tokens])
        if sequence.cached_tokens is None:
            sequence.cached_tokens = opened.computed
        return True

    def _is_displaced(self, sequence: Sequence) -> bool:
        """Whether it would surely fit, but for the later sequences that have passed it."""
        arrival = self._arrivals[sequence]
        earlier = [s.table for s in self.running if s.table and self._arrivals[s] < arrival]
        room = self._cache.pool.count - sum(table.size for table in earlier)
        return (
            len(earlier) < len(self.running)
            and self._cache.most_blocks(len(sequence.tokens)) <= room
        )

    def _is_coming(self, sequence: Sequence, hit: int) -> bool:
        """Whether a running sequence is about to compute more that this one could reuse."""
        for other in self.running:
            most = min(sequence.first_needed, len(other.tokens)) // self._cache.block_tokens
            if other.table and most > other.computed // self._cache.block_tokens:
                shared = sequence.shared_blocks(other, most)
                if self._cache.promise(other.table, hit, shared):
                    return True
        return False

    def _share(self, budget: int) -> list[tuple[Sequence, int]]:
        """Decoding comes first. Of the rest, the oldest prefill gets half, so that long ones end,
        and then the shortest go first, so that they never wait for a long one. Only one of under
        half its length passes the oldest: two that took turns would both end late."""
        ready = [sequence for sequence in self.running if sequence.is_ready]
        decoding = [sequence for sequence in ready if sequence.uncomputed == 1]
        prefilling = [sequence for sequence in ready if sequence.uncomputed > 1]
        shares = dict.fromkeys(decoding[:budget], 1)
        budget -= len(shares)
        if prefilling:
            shares[prefilling[0]] = min(prefilling[0].uncomputed, (budget + 1) // 2)
            budget -= shares[prefilling[0]]
        prefilling.sort(key=lambda sequence: sequence.uncomputed / (1 + (sequence in shares)))
        for sequence in prefilling + decoding:
            given = shares.get(sequence, 0)
            more = min(budget, sequence.uncomputed + len(sequence.drafts) - given)
            shares[sequence] = given + more
            budget -= more
        return [(sequence, share) for sequence, share in shares.items() if share]
