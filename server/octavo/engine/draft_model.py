"""Guesses from a smaller model, which samples with the same luck as the served one.

Its cache has a block for each of the served model's, so it needs no pool or tables of its own. It
fills them only for sequences that are worth guessing for.
"""

import bisect
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from octavo.engine.clock import StepClock
from octavo.engine.grammar import GrammarError
from octavo.engine.interfaces import Batch, Chunk, Executor, Logits
from octavo.engine.sampler import NonFiniteLogits, Row, Sampler
from octavo.engine.sequence import Sequence

STEP_ROWS = 128
_FEW_ROWS = 4  # cost no more than the pass that a guess needs anyway
# A guess is likelier to be right the further it led the runner-up. The rates follow what happens.
_LEADS = 0.4, 0.8, 1.3, 2, 3, 4.5
_FIRST_RATES = 0.33, 0.43, 0.53, 0.65, 0.78, 0.88, 0.96
_LEAD_MEMORY, _SEQUENCE_MEMORY = 100, 32  # guesses that a rate mostly rests on
_PASS_MEMORY = 8
_USUAL_RATE = 0.7
_USUAL_SAVING = 0.25  # of the time of a reply
_USUAL_REPLY_TOKENS = 256


@dataclass
class _Progress:
    computed: int  # the sequence's final tokens that this model has read
    hit_rate: float = _USUAL_RATE
    guessed_at: int = 0
    guesses: list[tuple[int, int]] = field(default_factory=list)  # each token, and its lead's rank


@dataclass
class _Attempt:
    sampler: Sampler
    bars: list[float]
    chance: float = 1.0  # that all of its guesses so far are right


class DraftModel:
    def __init__(
        self,
        executor: Executor,
        *,
        own_vocab_size: int,
        vocab_size: int,
        hidden_size: int,
        max_len: int,
    ) -> None:
        self.executor, self._max_len = executor, max_len
        self._shared_ids = min(own_vocab_size, vocab_size)  # models pad their vocabularies
        self._row, self._clock = Row(vocab_size), StepClock(hidden_size)
        self._progress: dict[Sequence, _Progress] = {}
        self._prefix_in: dict[int, bytes] = {}  # what each full block holds here
        self._rates = list(_FIRST_RATES)
        self._pass_s = 0.0  # of a pass that only guesses
        executor.forward(
            Batch.of([Chunk([0], 0, [0], range(1))], executor.block_tokens)
        )  # warms it

    def keep_only(self, running: list[Sequence]) -> None:
        """Others have ended, or lost their blocks."""
        self._progress = {s: self._progress[s] for s in running if s in self._progress}

    def propose(
        self,
        bars_of: dict[Sequence, list[float]],
        token_s: float,
        credit_s: float,
        reserve: Callable[[Sequence, int], bool],
    ) -> None:
        """Replaces the `drafts` of those sequences that it can guess for."""
        # A pass of this model must pay for itself too.
        pass_bar = self._pass_s / token_s / len(bars_of)
        self._pass_s *= 1 - 1 / _LEAD_MEMORY  # or one slow spell could rule out all later passes
        room, runs, attempts = STEP_ROWS, {}, {}
        for sequence, bars in bars_of.items():
            progress, known = self._review(sequence), len(sequence.tokens)
            if progress.hit_rate < bars[0] + pass_bar or known + len(bars) > self._max_len:
                # A hard passage ends, so its misses are slowly forgotten.
                progress.hit_rate += (_USUAL_RATE - progress.hit_rate) / _LEAD_MEMORY
                continue
            is_behind = progress.computed < known
            if room and is_behind and self._is_worth_reading(sequence, token_s, credit_s):
                unread = sequence.tokens[progress.computed :][:room]
                room -= len(unread)
                wanted = range(known - 1 - progress.computed, len(unread))
                runs[sequence] = self._run(sequence, unread, progress.computed, wanted)
                self._advance(sequence, progress.computed + len(unread))
                if wanted:
                    progress.guessed_at, sequence.drafts = known, []
                    attempts[sequence] = _Attempt(sequence.sampler.fork(), bars)
        while runs:
            logits, runs = self._forward(list(runs.values())), {}
            for (sequence, attempt), row in zip(attempts.items(), logits, strict=True):
                if self._guess(sequence, attempt, row, pass_bar):
                    end = len(sequence.tokens) + len(sequence.drafts)
                    if reserve(sequence, end):
                        runs[sequence] = self._run(
                            sequence, sequence.drafts[-1:], end - 1, range(1)
                        )
            attempts = {sequence: attempts[sequence] for sequence in runs}

    def _guess(
        self, sequence: Sequence, attempt: _Attempt, logits: Logits, pass_bar: float
    ) -> bool:
        """Adds a draft if that is worth checking. Returns whether another is worth a pass."""
        try:
            self._row.load(logits[: self._shared_ids])
            token = attempt.sampler.choose(self._row)
        except (NonFiniteLogits, GrammarError):
            return False
        progress, drafts, bars = self._progress[sequence], sequence.drafts, attempt.bars
        rank = bisect.bisect(_LEADS, attempt.sampler.lead)
        progress.guesses.append((token, rank))
        attempt.chance *= self._rates[rank]
        if attempt.chance < bars[len(drafts)] or token >= self._shared_ids:
            return False
        drafts.append(token)
        if len(drafts) == len(bars) or token in sequence.sampling.stop_token_ids:
            return False
        return attempt.chance * progress.hit_rate > bars[len(drafts)] + pass_bar

    def _review(self, sequence: Sequence) -> _Progress:
        """Scores the last guesses, up to the first wrong one."""
        if not (progress := self._progress.get(sequence)):
            size, held = self.executor.block_tokens, 0
            while (held + 1) * size < len(sequence.tokens) and self._prefix_in.get(
                sequence.blocks[held]
            ) == sequence.prefix(held):
                held += 1
            progress = self._progress[sequence] = _Progress(held * size)
        actual, kept = sequence.tokens[progress.guessed_at :] if progress.guesses else [], 0
        for (token, rank), right in zip(progress.guesses, actual, strict=False):
            self._rates[rank] += ((token == right) - self._rates[rank]) / _LEAD_MEMORY
            progress.hit_rate += ((token == right) - progress.hit_rate) / _SEQUENCE_MEMORY
            if token != right:
                break
            kept += 1
        # Every guess but the last was read, and the newest token must be read for its logits.
        kept = min(kept, len(progress.guesses) - 1, len(actual) - 1)
        if kept > 0:
            self._advance(sequence, progress.guessed_at + kept)
        progress.guesses = []
        return progress

    def _is_worth_reading(self, sequence: Sequence, token_s: float, credit_s: float) -> bool:
        start = self._progress[sequence].computed
        unread = len(sequence.tokens) - start
        to_come = min(sequence.sampling.max_tokens - sequence.generated, _USUAL_REPLY_TOKENS)
        cost_s = self._clock.row_s * self._clock.work(unread, start + unread // 2)
        saving_s = _USUAL_SAVING * to_come * token_s
        return (
            not self._clock.has_timed_rows
            or cost_s < min(credit_s, saving_s)
            or unread <= _FEW_ROWS
        )

    def _run(self, sequence: Sequence, tokens: list[int], past: int, wanted: range) -> Chunk:
        size = self.executor.block_tokens
        for block in sequence.blocks[past // size : (past + len(tokens) - 1) // size + 1]:
            self._prefix_in.pop(block, None)
        return Chunk(
            [min(token, self._shared_ids - 1) for token in tokens], past, sequence.blocks, wanted
        )

    def _advance(self, sequence: Sequence, computed: int) -> None:
        progress, size = self._progress[sequence], self.executor.block_tokens
        for block in range(progress.computed // size, computed // size):
            self._prefix_in[sequence.blocks[block]] = sequence.prefix(block)
        progress.computed = computed

    def _forward(self, runs: list[Chunk]) -> Logits:
        started = time.perf_counter()
        logits = self.executor.forward(Batch.of(runs, self.executor.block_tokens))
        self._clock.record(runs, seconds := time.perf_counter() - started)
        if all(len(run.token_ids) <= _FEW_ROWS for run in runs):
            self._pass_s += (seconds - self._pass_s) / _PASS_MEMORY
        return logits
