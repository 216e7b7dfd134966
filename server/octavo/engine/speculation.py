"""Speculative decoding: when to propose draft tokens, and how many.

A draft token is verified by sampling its position as usual and comparing, so output never changes.
Drafts are proposed only while they are expected to save more time than they cost. A time budget of
what they really saved stops them when that expectation is wrong.
"""

import time

from octavo.engine.clock import StepClock
from octavo.engine.draft_model import DraftModel
from octavo.engine.lookup import History
from octavo.engine.sequence import Sequence

_MOST_DRAFTS = 12  # a recurrent layer can take back up to a block of them
_LEAST_THRESHOLD, _MOST_THRESHOLD = 0.08, 0.7  # on a draft token's chance of acceptance
_DRAFT_ROW_COST = 1.15  # against a prefill's row, which needs no logits
_SURE_LOOKUP = 3  # draft tokens; with fewer, a draft model is asked instead
_ALLOWANCE = 0.015  # the share of all time that speculation may lose
_FIRST_BUDGET_S, _MOST_BUDGET_S = 1.0, 5.0
_MEMORY = 8  # steps that an average mostly rests on
_STALE_STEPS = 64
_MOST_NOISE = 1.1


class Speculator:
    def __init__(self, draft_model: DraftModel | None = None, is_exact: bool = True) -> None:
        """Unless `is_exact`, extra rows disturb a step's logits, so replies that should repeat
        get no drafts."""
        self.draft_model, self._is_exact = draft_model, is_exact
        self._histories: dict[Sequence, History] = {}
        self._budget_s = _FIRST_BUDGET_S
        self._drafting_s = 0.0  # in this step
        # Steps with no drafts: their sequences, their seconds, and the steps since the last.
        self._sequences, self._plain_s, self._age = 0, 0.0, 0
        self._speed_up, self._is_speculating = 1.0, False

    def propose(self, running: list[Sequence], clock: StepClock) -> None:
        """Sets each sequence's `drafts`."""
        started = time.perf_counter()
        self._histories = {s: self._histories.get(s) or History() for s in running}
        thresholds = self._thresholds(running, clock)
        unsure = {}
        for sequence, history in self._histories.items():
            sequence.drafts = []
            if thresholds and sequence.generated and (self._is_exact or sequence.sampler.is_random):
                history.extend(sequence.tokens)
                own = thresholds[: sequence.sampling.max_tokens - sequence.generated - 1]
                sequence.drafts = history.drafts(own)
                if own and len(sequence.drafts) < _SURE_LOOKUP:
                    unsure[sequence] = own
        if self.draft_model:
            self.draft_model.keep_only(running)
            if unsure:
                self.draft_model.propose(unsure, self._token_s, self._budget_s)
        self._drafting_s = time.perf_counter() - started

    def record(self, seconds: float, sequences: int, rows: int, new_tokens: int) -> None:
        """After each step's forward pass, which took `seconds`."""
        self._budget_s = min(self._budget_s + _ALLOWANCE * seconds, _MOST_BUDGET_S)
        self._budget_s -= self._drafting_s
        self._age += 1
        if rows == sequences:
            memory = _MEMORY if sequences == self._sequences and self._age < _MEMORY else 1
            self._plain_s += (seconds - self._plain_s) / memory
            self._sequences, self._age = sequences, 0
        if sequences == self._sequences:  # one slow step must not make all later ones look good
            self._plain_s = min(self._plain_s, _MOST_NOISE * seconds)
        speed_up = 1.0
        if self._is_speculating:
            worth_s = self._plain_s * new_tokens / sequences
            self._budget_s += (worth_s - seconds) * (rows > sequences)
            speed_up = worth_s / (seconds + self._drafting_s)
        self._speed_up += (speed_up - self._speed_up) / (4 * _MEMORY)

    @property
    def _token_s(self) -> float:
        """What one more accepted token saves."""
        return self._plain_s / self._sequences / max(1.0, self._speed_up)

    def _thresholds(self, running: list[Sequence], clock: StepClock) -> list[float]:
        """The chance that each further draft token needs to pay for its row, while any could."""
        count, thresholds = len(running), []
        is_timed = count == self._sequences and self._age < _STALE_STEPS
        # During a prefill, arithmetic is the limit and no row is cheap.
        if running and is_timed and self._budget_s > 0 and all(s.uncomputed == 1 for s in running):
            row_s, passes = _DRAFT_ROW_COST * clock.row_s, clock.reads.passes
            attention = clock.attention(max(s.computed for s in running))
            pass_s = self._plain_s / passes(count)
            for rows in range(2 * count, (_MOST_DRAFTS + 2) * count, count):
                # Until arithmetic takes as long as reading the weights, it hides behind that.
                exposed = min(1.0, row_s * rows / (pass_s * passes(rows))) ** 3
                new_experts_s = pass_s * (passes(rows) - passes(rows - count)) / count
                cost_s = max(row_s * exposed, new_experts_s) + row_s * attention
                if cost_s / self._token_s >= _MOST_THRESHOLD:
                    break
                thresholds.append(max(_LEAST_THRESHOLD, cost_s / self._token_s))
        self._is_speculating = bool(thresholds)
        return thresholds
