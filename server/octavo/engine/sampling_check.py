"""The check that newly compiled sampling kernels must pass, against NumPy that sorts."""

import numpy as np

from octavo.engine.interfaces import Logits
from octavo.engine.logits_row import LogitsRow, NonFiniteLogits
from octavo.engine.sampling_kernels import GOLDEN, MIXERS
from octavo.simd.checks import Mismatch, expect_close
from octavo.simd.linker import Kernels

_VOCAB_SIZE = 1000
_FILTERS = (0, 0, 1, 0), (1, 0, 1, 0), (0.7, 40, 0.9, 0), (1.5, 0, 0.3, 0), (2, 700, 0.95, 0.05)


def check_sampling(kernels: Kernels) -> None:
    row, random = LogitsRow(_VOCAB_SIZE, kernels), np.random.default_rng(0)
    for position in range(20):
        logits = 2.5 * random.standard_normal(_VOCAB_SIZE, np.float32)
        row.load(logits)
        got, best = row.logprobs(logits, 20)(0), np.argsort(-logits)[:20]
        expected = logits - np.logaddexp.reduce(logits)
        expect_close("ranking", [got.logprob, *got.top_logprobs], expected[[0, *best]], 1e-4)
        allowed = random.random(1024) < 0.7
        row.mask(np.packbits(allowed, bitorder="little").view(np.int32))
        logits[~allowed[:_VOCAB_SIZE]] = -np.inf
        for temperature, top_k, top_p, min_p in _FILTERS:
            settings = temperature, top_k, top_p, min_p, 7, position
            if row.draw(*settings)[0] != _plain_draw(logits, *settings):
                raise Mismatch("sampling picks another token")
    try:
        row.load(logits)
    except NonFiniteLogits:
        return
    raise Mismatch("logits that are not finite go unnoticed")


def _plain_draw(
    logits: Logits,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    position: int,
) -> int:
    order = np.argsort(-logits)[: top_k or None]
    if not temperature:
        return int(order[0])
    masses = np.exp((logits[order] - logits.max()).astype(float) / temperature)
    masses *= masses >= min_p
    masses *= masses.cumsum() - masses < top_p * masses.sum()

    def mix(state: np.ndarray) -> np.ndarray:
        state = state + GOLDEN
        state = (state ^ state >> 30) * MIXERS[0]
        state = (state ^ state >> 27) * MIXERS[1]
        mixed: np.ndarray = state ^ state >> 31
        return mixed

    bits = mix(mix(mix(np.array([seed], np.uint64)) + position) + order.astype(np.uint64) * GOLDEN)
    return int(order[np.argmax(masses / -np.log1p(-((bits >> 12) + 0.5) * 2.0**-52))])
