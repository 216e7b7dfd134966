"""Draft tokens from a smaller model, which samples with the same Gumbel noise as the served one.

It has a cache of its own, which it fills only for sequences that are worth drafting for.
"""

import bisect
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from octavo.engine.cache.manager import BlockTable, CacheManager
from octavo.engine.clock import StepClock
from octavo.engine.grammar import GrammarError
from octavo.engine.interfaces import Batch, Chunk, Executor, Logits
from octavo.engine.logits_row import LogitsRow, NonFiniteLogits
from octavo.engine.sampler import Sampler
from octavo.engine.sequence import Sequence

STEP_ROWS = 128
_FEW_ROWS = 4  # cost no more than the pass that a draft token needs anyway
# The wider a draft token's margin, the likelier its acceptance. The rates follow what happens.
_MARGINS = 0.4, 0.8, 1.3, 2, 3, 4.5
_FIRST_RATES = 0.33, 0.43, 0.53, 0.65, 0.78, 0.88, 0.96
_MARGIN_MEMORY, _SEQUENCE_MEMORY = 100, 32  # draft tokens that a rate mostly rests on
_PASS_MEMORY = 8
_USUAL_RATE = 0.7
_USUAL_SAVING = 0.25  # of the time of a reply
_USUAL_REPLY_TOKENS = 256


@dataclass
class _Progress:
    table: BlockTable
    acceptance_rate: float = _USUAL_RATE
    drafted_at: int = 0
    drafted: list[tuple[int, int]] = field(
        default_factory=list
    )  # each token, and its margin's rank


@dataclass
class _Attempt:
    sampler: Sampler
    thresholds: list[float]
    chance: float = 1.0  # that all of its draft tokens so far are accepted


class DraftModel:
    def __init__(
        self,
        executor: Executor,
        row: LogitsRow,
        clock: StepClock,
        *,
        vocab_size: int,
        max_len: int,
        message_ends: Collection[int] = (),
    ) -> None:
        """`row` is of the served model's vocabulary, which may be padded to another size."""
        self.executor, self._row, self._clock, self._max_len = executor, row, clock, max_len
        self._shared_ids = min(vocab_size, row.vocab_size)
        self._cache = CacheManager(executor, STEP_ROWS, message_ends)
        self._progress: dict[Sequence, _Progress] = {}
        self._rates = list(_FIRST_RATES)
        self._pass_s = 0.0  # of a pass that only drafts
        if isinstance(table := self._cache.open(bytes, 0, 1), BlockTable):  # pages the weights in
            warming = self._cache.chunk(table, [0], 0, range(1), 1)
            executor.forward(Batch.of([warming], executor.block_tokens))
            self._cache.free(table)

    def keep_only(self, running: list[Sequence]) -> None:
        for sequence in self._progress.keys() - set(running):
            self._cache.free(self._progress.pop(sequence).table)

    def propose(
        self, thresholds_of: dict[Sequence, list[float]], token_s: float, budget_s: float
    ) -> None:
        """Replaces the `drafts` of those sequences that it can draft for."""
        # A pass of this model must pay for itself too.
        pass_cost = self._pass_s / token_s / len(thresholds_of)
        self._pass_s *= 1 - 1 / _MARGIN_MEMORY  # or one slow spell could rule out all later passes
        room, chunks, attempts = STEP_ROWS, {}, {}
        for sequence, thresholds in thresholds_of.items():
            known = len(sequence.tokens)
            if known + len(thresholds) > self._max_len or not (progress := self._review(sequence)):
                continue
            if progress.acceptance_rate < thresholds[0] + pass_cost:
                # A hard passage ends, so its rejections are slowly forgotten.
                progress.acceptance_rate += (
                    _USUAL_RATE - progress.acceptance_rate
                ) / _MARGIN_MEMORY
                continue
            table = progress.table
            if (
                room
                and table.computed < known
                and self._is_worth_prefill(sequence, token_s, budget_s)
                and self._cache.reserve(table, known)
            ):
                tokens = sequence.tokens[table.computed :][:room]
                room -= len(tokens)
                wanted = range(known - 1 - table.computed, len(tokens))
                chunks[sequence] = self._chunk(sequence, tokens, table.computed, wanted)
                if wanted:
                    progress.drafted_at, sequence.drafts = known, []
                    attempts[sequence] = _Attempt(sequence.sampler.fork(), thresholds)
        while chunks:
            logits, chunks = self._forward(chunks), {}
            for (sequence, attempt), row in zip(attempts.items(), logits, strict=True):
                end = len(sequence.tokens) + len(sequence.drafts) + 1
                table = self._progress[sequence].table
                if self._draft(sequence, attempt, row, pass_cost) and self._cache.reserve(
                    table, end
                ):
                    chunks[sequence] = self._chunk(
                        sequence, sequence.drafts[-1:], end - 1, range(1)
                    )
            attempts = {sequence: attempts[sequence] for sequence in chunks}

    def _draft(
        self, sequence: Sequence, attempt: _Attempt, logits: Logits, pass_cost: float
    ) -> bool:
        """Adds a draft token if it is worth verifying. Returns whether the next is worth a pass."""
        try:
            self._row.load(logits[: self._shared_ids])
            token = attempt.sampler.choose(self._row)
        except (NonFiniteLogits, GrammarError):
            return False
        progress, drafts, thresholds = self._progress[sequence], sequence.drafts, attempt.thresholds
        rank = bisect.bisect(_MARGINS, attempt.sampler.margin)
        progress.drafted.append((token, rank))
        attempt.chance *= self._rates[rank]
        if attempt.chance < thresholds[len(drafts)] or token >= self._shared_ids:
            return False
        drafts.append(token)
        if len(drafts) == len(thresholds) or token in sequence.sampling.stop_token_ids:
            return False
        return attempt.chance * progress.acceptance_rate > thresholds[len(drafts)] + pass_cost

    def _review(self, sequence: Sequence) -> _Progress | None:
        """Learns from the last draft tokens, up to the first rejected. None if there is no room."""
        if not (progress := self._progress.get(sequence)):
            hit = self._cache.longest_hit(sequence.block_hash, len(sequence.tokens) - 1)
            table = self._cache.open(sequence.block_hash, hit, hit * self._cache.block_tokens)
            if not isinstance(table, BlockTable):
                return None
            self._cache.mark_branches(table, sequence.tokens[: sequence.prompt_tokens])
            progress = self._progress[sequence] = _Progress(table)
        actual, kept = sequence.tokens[progress.drafted_at :] if progress.drafted else [], 0
        for (token, rank), right in zip(progress.drafted, actual, strict=False):
            self._rates[rank] += ((token == right) - self._rates[rank]) / _MARGIN_MEMORY
            progress.acceptance_rate += (
                (token == right) - progress.acceptance_rate
            ) / _SEQUENCE_MEMORY
            if token != right:
                break
            kept += 1
        # All but the last were computed, and the newest token must be computed for its logits.
        kept = min(kept, len(progress.drafted) - 1, len(actual) - 1)
        if kept > 0:
            self._cache.commit(progress.table, progress.drafted_at + kept)
        progress.drafted = []
        return progress

    def _is_worth_prefill(self, sequence: Sequence, token_s: float, budget_s: float) -> bool:
        start = self._progress[sequence].table.computed
        uncomputed = len(sequence.tokens) - start
        to_come = min(sequence.sampling.max_tokens - sequence.generated, _USUAL_REPLY_TOKENS)
        cost_s = self._clock.row_s * self._clock.work(uncomputed, start + uncomputed // 2)
        saving_s = _USUAL_SAVING * to_come * token_s
        return (
            not self._clock.has_timed_rows
            or cost_s < min(budget_s, saving_s)
            or uncomputed <= _FEW_ROWS
        )

    def _chunk(self, sequence: Sequence, tokens: list[int], past: int, wanted: range) -> Chunk:
        ids = [min(token, self._shared_ids - 1) for token in tokens]
        table = self._progress[sequence].table
        return self._cache.chunk(table, ids, past, wanted, len(sequence.tokens))

    def _forward(self, chunks: dict[Sequence, Chunk]) -> Logits:
        started = time.perf_counter()
        logits = self.executor.forward(Batch.of([*chunks.values()], self.executor.block_tokens))
        self._clock.record([*chunks.values()], seconds := time.perf_counter() - started)
        if all(len(chunk.token_ids) <= _FEW_ROWS for chunk in chunks.values()):
            self._pass_s += (seconds - self._pass_s) / _PASS_MEMORY
        for sequence, chunk in chunks.items():
            final = min(chunk.past + len(chunk.token_ids), len(sequence.tokens))
            self._cache.commit(self._progress[sequence].table, final)
        return logits
