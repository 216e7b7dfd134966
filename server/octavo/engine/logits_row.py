"""One row of logits at a time, in buffers that are used again."""

from collections.abc import Callable

import numpy as np

from octavo.engine import sampling_kernels
from octavo.engine.interfaces import Integers, Logits
from octavo.protocol.messages import Logprobs
from octavo.simd.linker import Kernels
from octavo.simd.vector import LANES

GREEDY_BELOW = 1e-5  # temperatures that would overflow


class NonFiniteLogits(Exception):
    pass


class LogitsRow:
    def __init__(self, vocab_size: int, kernels: Kernels) -> None:
        groups = vocab_size // LANES + 1
        self.vocab_size = vocab_size
        self.values = np.full(groups * LANES, -np.inf, np.float32)
        maxima, margin = np.empty(groups, np.float32), np.empty(1, np.float32)
        heap = np.empty(vocab_size + 1, np.int32)
        self._row = sampling_kernels.Row(groups, self.values, maxima, heap, margin)
        self._copy_finite = kernels.bind(sampling_kernels.copy_finite)
        self._apply_mask = kernels.bind(sampling_kernels.apply_mask)
        self._rank = kernels.bind(sampling_kernels.rank)
        self._draw = kernels.bind(sampling_kernels.draw)

    def load(self, logits: Logits) -> None:
        logits = np.ascontiguousarray(logits[: self.vocab_size], np.float32)
        if not self._copy_finite(self._row, logits.ctypes.data, len(logits)):
            raise NonFiniteLogits

    def mask(self, allowed: Integers) -> None:
        """`allowed` has a bit for each token."""
        self._apply_mask(self._row, allowed.ctypes.data, len(allowed))

    def logprobs(self, logits: Logits, alternatives: int) -> Callable[[int], Logprobs]:
        """For the row just loaded from `logits`. It still holds after the row is changed."""
        count = min(alternatives, self.vocab_size)
        divisor, best = self._rank(self._row, count), self._row.heap[:count]
        ids, logprobs = best.tolist(), [value - divisor for value in logits[best].tolist()]
        return lambda token: Logprobs(float(logits[token]) - divisor, ids, logprobs)

    def draw(
        self, temperature: float, top_k: int, top_p: float, min_p: float, seed: int, position: int
    ) -> tuple[int, float]:
        """A token, and its margin over the runner-up."""
        temperature = 0.0 if temperature < GREEDY_BELOW else temperature
        top_k = top_k if top_k < self.vocab_size else 0
        token = self._draw(self._row, temperature, top_k, top_p, min_p, seed, position)
        return token, float(self._row.margin[0])
