"""Prompt lookup: guess that text which has appeared before will go on as it did."""

from dataclasses import dataclass, field

_MATCH_LENGTHS = 8, 4, 3, 2, 1
_MEMORY = 24  # guesses that a hit rate mostly rests on


@dataclass
class History:
    """One sequence's tokens, and how well guessing from them has gone."""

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

    def drafts(self, bars: list[float]) -> list[int]:
        """`bars` has the chance of being right that each further guess needs."""
        self.guess, text = None, self.text
        for length in _MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, len(text) - 1)) >= 0:
                break
        else:
            return []
        following = text[found + length :][: len(bars) + 1]
        self.guess = length, ord(following[0])
        drafts: list[int] = []
        chance = 1.0
        for matched, bar in enumerate(bars, length):
            chance *= self.hit_rates[next(n for n in _MATCH_LENGTHS if n <= matched)]
            if chance < bar:
                break
            drafts.append(ord(following[len(drafts) % len(following)]))  # a short loop goes round
        return drafts
