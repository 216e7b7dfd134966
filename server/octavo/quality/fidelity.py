"""How far one model's predictions are from another's, and a built-in text to measure that on."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from octavo.engine.interfaces import Logits


def sample_text() -> str:
    """A few hundred tokens of mixed prose, dialogue, code and data."""
    return files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")


@dataclass
class Fidelity:
    """Sums over the positions seen so far."""

    positions: int = 0
    divergence: float = 0.0
    agreements: int = 0
    surprise: float = 0.0

    def add(self, reference: Logits, logits: Logits, next_tokens: list[int] | None = None) -> None:
        """Rows of logits for the same positions."""
        for row, (expected, got) in enumerate(zip(reference, logits, strict=True)):
            expected, got = _log_softmax(expected), _log_softmax(got)
            self.positions += 1
            self.divergence += float((np.exp(expected) * (expected - got)).sum())
            self.agreements += int(expected.argmax() == got.argmax())
            if next_tokens:
                self.surprise -= float(got[next_tokens[row]])

    @property
    def kl(self) -> float:
        return max(self.divergence / self.positions, 0.0)

    @property
    def agreement(self) -> float:
        return self.agreements / self.positions

    @property
    def perplexity(self) -> float:
        return float(np.exp(self.surprise / self.positions))


def _log_softmax(row: Logits) -> Logits:
    shifted: Logits = row - row.max()
    shifted -= np.log(np.exp(shifted).sum(dtype=np.float64))
    return shifted
