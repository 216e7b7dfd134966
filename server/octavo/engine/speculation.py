"""Decides when to guess ahead, and how far.

A guess is checked by sampling each position as usual and comparing, so output never changes.
Guesses are made only while they are expected to save more time than they cost. An account of what
they really saved stops them when that expectation is wrong.
"""

import time
from collections.abc import Callable

from octavo.engine.clock import StepClock
from octavo.engine.draft_model import DraftModel
from octavo.engine.lookup import History
from octavo.engine.sequence import Sequence

_MOST_DRAFTS = 12
_LEAST_CHANCE, _MOST_CHANCE = 0.08, 0.7  # that a guess may be asked to have
_DRAFT_ROW_COST = 1.15  # against a prompt's row, which needs no logits
_SURE_LOOKUP = 3  # guesses; with fewer, a draft model is asked instead
_ALLOWANCE = 0.015  # the share of all time that guessing may lose
_FIRST_CREDIT_S, _MOST_CREDIT_S = 1.0, 5.0
_MEMORY = 8  # steps that an average mostly rests on
_STALE_STEPS = 64
_MOST_NOISE = 1.1


class Speculator:
    def __init__(self, draft_model: DraftModel | None = None, is_exact: bool = True) -> None:
        """Unless `is_exact`, extra rows disturb a step's logits, so replies that should repeat
        get no guesses."""
        self.draft_model, self._is_exact = draft_model, is_exact
        self._histories: dict[Sequence, History] = {}
        self._credit_s = _FIRST_CREDIT_S
        self._drafting_s = 0.0  # in this step
        # Steps with no guesses: their sequences, their seconds, and the steps since the last.
        self._sequences, self._plain_s, self._age = 0, 0.0, 0
        self._speed_up, self._is_guessing = 1.0, False

    def propose(
        self, running: list[Sequence], clock: StepClock, reserve: Callable[[Sequence, int], bool]
    ) -> None:
        """Sets each sequence's `drafts`. `reserve` gives a sequence blocks for so many tokens."""
        started = time.perf_counter()
        self._histories = {s: self._histories.get(s) or History() for s in running}
        bars = self._bars(running, clock)
        unsure = {}
        for sequence, history in self._histories.items():
            sequence.drafts = []
            if bars and sequence.generated and (self._is_exact or sequence.sampler.is_random):
                history.extend(sequence.tokens)
                own = bars[: sequence.sampling.max_tokens - sequence.generated - 1]
                sequence.drafts = history.drafts(own)
                if own and len(sequence.drafts) < _SURE_LOOKUP:
                    unsure[sequence] = own
        if self.draft_model:
            self.draft_model.keep_only(running)
            if unsure:
                self.draft_model.propose(unsure, self._token_s, self._credit_s, reserve)
        self._drafting_s = time.perf_counter() - started

    def record(self, seconds: float, sequences: int, rows: int, new_tokens: int) -> None:
        """After each step's forward pass, which took `seconds`."""
        self._credit_s = min(self._credit_s + _ALLOWANCE * seconds, _MOST_CREDIT_S)
        self._credit_s -= self._drafting_s
        self._age += 1
        if rows == sequences:
            memory = _MEMORY if sequences == self._sequences and self._age < _MEMORY else 1
            self._plain_s += (seconds - self._plain_s) / memory
            self._sequences, self._age = sequences, 0
        if sequences == self._sequences:  # one slow step must not make all later ones look good
            self._plain_s = min(self._plain_s, _MOST_NOISE * seconds)
        speed_up = 1.0
        if self._is_guessing:
            worth_s = self._plain_s * new_tokens / sequences
            self._credit_s += (worth_s - seconds) * (rows > sequences)
            speed_up = worth_s / (seconds + self._drafting_s)
        self._speed_up += (speed_up - self._speed_up) / (4 * _MEMORY)

    @property
    def _token_s(self) -> float:
        """What one more right guess saves."""
        return self._plain_s / self._sequences / max(1.0, self._speed_up)

    def _bars(self, running: list[Sequence], clock: StepClock) -> list[float]:
        """The chance that each further guess needs, to pay for its row. Empty if none could."""
        count, bars = len(running), []
        # While a prompt is being read, arithmetic is the limit and no row is cheap.
        is_timed = count == self._sequences and self._age < _STALE_STEPS
        if running and is_timed and self._credit_s > 0 and all(s.gap == 1 for s in running):
            row_s = _DRAFT_ROW_COST * clock.row_s
            attention = clock.attention(max(s.computed for s in running))
            for guesses in range(1, _MOST_DRAFTS + 1):
                # Until arithmetic takes as long as reading the weights, it hides behind that.
                exposed = min(1.0, row_s * count * (guesses + 1) / self._plain_s) ** 3
                bar = max(_LEAST_CHANCE, row_s * (exposed + attention) / self._token_s)
                if bar < _MOST_CHANCE:
                    bars.append(bar)
        self._is_guessing = bool(bars)
        return bars
