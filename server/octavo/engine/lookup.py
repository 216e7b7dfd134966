"""Prompt lookup: draft tokens from the way that the same text went on before."""

from dataclasses import dataclass, field

_MATCH_LENGTHS = 8, 4, 3, 2, 1
_MEMORY = 24  # drafts that a hit rate mostly rests on


@dataclass
class History:
    """One sequence's tokens, and how often drafts from them have been right."""

    text: str = ""  # a character for each token, since `str.rfind` is a fast search
    prediction: tuple[int, int] | None = None  # the match's length, and the token that it predicted
    # For each match length. They start from rates seen on prose, and follow this sequence.
    hit_rates: dict[int, float] = field(
        default_factory=lambda: {8: 0.7, 4: 0.5, 3: 0.35, 2: 0.25, 1: 0.1}
    )

    def extend(self, tokens: list[int]) -> None:
        """Also scores the last prediction, whether or not it was worth verifying."""
        new = tokens[len(self.text) :]
        if self.prediction and new:
            length, token = self.prediction
            self.hit_rates[length] += ((new[0] == token) - self.hit_rates[length]) / _MEMORY
        self.text += "".join(map(chr, new))

    def drafts(self, thresholds: list[float]) -> list[int]:
        """`thresholds` has the chance of acceptance that each further draft token needs."""
        self.prediction, text = None, self.text
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, len(text) - 1)) >= 0:
                break
        else:
            return []
        following = text[found + length :][: len(thresholds) + 1]
        self.prediction = length, ord(following[0])
        drafts: list[int] = []
        chance = 1.0
        for matched, threshold in enumerate(thresholds, length):
            chance *= self.hit_rates[next(n for n in _MATCH_LENGTHS if n <= matched)]
            if chance < threshold:
                break
            drafts.append(ord(following[len(drafts) % len(following)]))  # a short loop goes round
        return drafts
