"""Prompt lookup: guess that text which has appeared before will go on as it did.

A guess is checked by sampling each position as usual and comparing, so output never changes.
Guesses are made only while they are expected to save more time than they cost.
"""

import math
from dataclasses import dataclass, field

from octavo.engine.sequence import Sequence

_MATCH_LENGTHS = 8, 4, 3, 2, 1
_MOST_DRAFTS = 12
_LEAST_CHANCE, _MOST_CHANCE = 0.12, 0.7  # that a guess may be asked to have
_MEMORY = 24  # guesses that a hit rate mostly rests on
_COMPUTE_BOUND_ROWS = 32  # a step this large shows what one more row costs
_DRAFT_ROW_COST = 1.6  # against a prompt's row, which needs no logits and shares its cache reads


@dataclass
class _History:
    text: str = ""  # a character for each token, since `str.rfind` is a fast search
    guess: tuple[int, int] | None = None  # the match's length, and the token that it predicted
    # For each match length. They start from rates seen on prose, and follow this sequence.
    hit_rates: dict[int, float] = field(
        default_factory=lambda: {8: 0.7, 4: 0.5, 3: 0.35, 2: 0.25, 1: 0.1}
    )

    def extend(self, tokens: list[int]) -> None:
        """Also scores the last guess, whether or not it was worth checking."""
        new = tokens[len(self.text) :]
        if self.guess and new:
            length, token = self.guess
            self.hit_rates[length] += ((new[0] == token) - self.hit_rates[length]) / _MEMORY
        self.text += "".join(map(chr, new))

    def drafts(self, most: int, least_chance: float) -> list[int]:
        self.guess, text = None, self.text
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, len(text) - 1)) >= 0:
                break
        else:
            return []
        following = text[found + length :][: most + 1]
        self.guess = length, ord(following[0])
        drafts: list[int] = []
        chance = 1.0
        for matched in range(length, length + most):
            chance *= self.hit_rates[next(n for n in _MATCH_LENGTHS if n <= matched)]
            if chance < least_chance:
                break
            drafts.append(ord(following[len(drafts) % len(following)]))  # a short loop goes round
        return drafts


class PromptLookup:
    def __init__(self) -> None:
        self._histories: dict[Sequence, _History] = {}
        self._row_s = math.inf
        self._plain_step = 0, 0.0  # the latest with no drafts: its sequences, and its seconds

    def propose(self, running: list[Sequence]) -> None:
        """Sets each sequence's `drafts`."""
        self._histories = {s: self._histories.get(s) or _History() for s in running}
        sequences, step_s = self._plain_step
        least_chance = math.inf
        # While a prompt is being read, arithmetic is the limit and no row is cheap.
        if running and len(running) == sequences and all(s.gap == 1 for s in running):
            saving_s = step_s / sequences
            least_chance = max(_LEAST_CHANCE, _DRAFT_ROW_COST * self._row_s / saving_s)
        for sequence, history in self._histories.items():
            sequence.drafts = []
            if least_chance < _MOST_CHANCE and sequence.generated:
                history.extend(sequence.tokens)
                most = min(_MOST_DRAFTS, sequence.sampling.max_tokens - sequence.generated - 1)
                sequence.drafts = history.drafts(most, least_chance)

    def record_step(self, seconds: float, rows: int, sequences: int) -> None:
        if rows >= _COMPUTE_BOUND_ROWS or seconds / rows < self._row_s:
            self._row_s = seconds / rows
        if rows == sequences:
            self._plain_step = sequences, seconds
