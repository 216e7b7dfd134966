"""Rounds to int8 as `narrow.py` rounds to fewer bits: each weight makes up for earlier errors.

Pooling averages out the error of rounding inputs, so that of the weights is most of what is left.
"""

from concurrent.futures import Executor

import numpy as np

from octavo.backends.cpu.kernels.layout import Matrix
from octavo.backends.cpu.narrow import Feedback, plan_feedback
from octavo.backends.cpu.panels import SLICE_OUTPUTS, fill_panels, read_bfloat16, rotated
from octavo.backends.cpu.quantize import largest_norms, quantize, quantize_rows, smoothing_for
from octavo.models.formats.tensors import Array
from octavo.simd.tiles import Int8Product
from octavo.simd.vector import LANES

_MOST_NORM = Int8Product.weight_norm_limit + (LANES / 2) ** 0.5 / 2  # as plain rounding may leave


def quantize_with_feedback(
    matrix: Matrix, energy: Array, samples: Array, threads: Executor
) -> Matrix:
    """`samples` are typical inputs [tokens, channels], and `energy` their `input_energy`."""
    quantized, smoothing = quantize(matrix, energy, threads), smoothing_for(matrix, energy, threads)
    if plan := plan_feedback(samples, energy, smoothing):
        firsts = range(0, matrix.panels * LANES, SLICE_OUTPUTS)
        values = np.concatenate([read_bfloat16(matrix.weights, x) for x in firsts]) * smoothing
        codes, scales = quantize_rows(values)
        rounded = _round(rotated(values) / scales[:, None], plan)
        fits = (largest_norms(rounded) <= _MOST_NORM) & (np.abs(rounded).max(1) <= 127)
        codes[fits] = rounded[fits] + 128
        fill_panels(quantized.weights, 0, codes)
    return quantized


def _round(weights: Array, plan: list[Feedback]) -> Array:
    """[outputs, inputs]"""
    groups = np.ascontiguousarray(weights.T).reshape(len(plan), LANES, -1)
    carried = np.zeros((len(plan[0].directions), len(weights)), np.float32)
    for own, feedback in zip(groups, plan, strict=True):
        aims = own + feedback.response @ carried
        errors = np.empty_like(aims)
        for n, aim in enumerate(aims):
            errors[n] = aim - np.rint(aim + feedback.within[n, :n] @ errors[:n])
        rounded = np.rint(aims - errors)
        carried += feedback.directions @ (own - rounded)
        own[:] = rounded
    return groups.reshape(-1, len(weights)).T
