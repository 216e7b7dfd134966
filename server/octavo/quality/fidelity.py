"""How far one model's predictions are from another's."""

from dataclasses import dataclass

import numpy as np

from octavo.engine.interfaces import Logits


class Reference:
    """One model's predictions, kept in the form that makes many comparisons quick."""

    def __init__(self, logits: Logits) -> None:
        self._probabilities, self._entropy = np.empty(logits.shape, np.float32), 0.0
        for row, target in zip(logits, self._probabilities, strict=True):
            logprobs = _log_softmax(row)
            self._entropy -= float((np.exp(logprobs, target) * logprobs).sum(dtype=np.float64))

    def divergence(self, logits: Logits) -> float:
        """The mean KL divergence of `logits` from these predictions."""
        rows = zip(self._probabilities, logits, strict=True)
        surprise = -sum(float((p * _log_softmax(row)).sum(dtype=np.float64)) for p, row in rows)
        return float(np.maximum((surprise - self._entropy) / len(logits), 0))  # NaN stays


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
