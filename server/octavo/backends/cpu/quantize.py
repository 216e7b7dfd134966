"""From bfloat16 matrices to int8.

Three steps keep the error small. Smoothing moves each input channel's size between activations and
weights until they balance. A Hadamard rotation spreads what outliers remain over 64 channels. Then
weights get a scale per output, and activations, at run time, one per token and group of 64.
"""

import functools
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from octavo.backends.cpu.kernels.layout import INT8, Matrix
from octavo.backends.cpu.panels import (
    SLICE_OUTPUTS,
    allocate_panels,
    fill_panels,
    read_bfloat16,
    rotated,
)
from octavo.models.formats.tensors import Array
from octavo.simd.tiles import Int8Product
from octavo.simd.vector import LANES

_HALVES = np.array(
    [[lane % 4 // 2 == half for half in range(2)] for lane in range(LANES)], np.float32
)
# Of the median, added to each channel's energy: a short text leaves some channels unexercised.
_ENERGY_FLOOR = 0.3
# The first token lives in channels of its own, and every later token attends to it. Leaving it out
# of the energies doubles the error.
_FIRST_TOKEN_SHARE = 0.2
_TINY = 1e-20


def input_energy(samples: Array, first_rows: Array) -> Array:
    """Each channel's share of inputs [tokens, channels], of which `first_rows` begin a text."""
    squares, weights = np.square(samples), np.full(len(samples), 1 / len(samples))
    weights[first_rows] += _FIRST_TOKEN_SHARE / len(first_rows)
    weights /= squares.sum(1) + _TINY
    energy: Array = np.einsum("t,tc->c", weights, squares)
    return energy


def floored(energy: Array) -> Array:
    raised: Array = energy + (_ENERGY_FLOOR * np.median(energy) + 1e-4 * energy.mean() + _TINY)
    return raised


def smoothing_for(matrix: Matrix, energy: Array, threads: Executor) -> Array:
    """What to multiply each input channel's weights by, and divide its activations by."""

    def slice_energy(first: int) -> Array:
        values = read_bfloat16(matrix.weights, first)
        energy: Array = np.einsum("oi,oi->i", values, values)
        return energy

    outputs = matrix.panels * LANES
    totals = functools.reduce(np.add, threads.map(slice_energy, range(0, outputs, SLICE_OUTPUTS)))
    weights = totals.astype(np.float64) / outputs
    weights += 1e-4 * weights.mean() + _TINY
    factors = (floored(energy) / weights) ** 0.25
    # Activations have a scale per group anyway, so evening out the weights' groups is free.
    group_sizes = np.sqrt((weights * factors**2).reshape(-1, LANES).mean(1))
    smoothing: Array = factors / group_sizes.repeat(LANES) * np.sqrt(weights.mean())
    return smoothing.astype(np.float32)


def largest_norms(values: Array) -> Array:
    """For each row, among the halves of its groups, which a tile sums in 16 bits."""
    squares = np.square(values).reshape(-1, LANES) @ _HALVES
    norms: Array = np.sqrt(squares.reshape(len(values), -1).max(1))
    return norms


def quantize_rows(values: Array) -> tuple[Array, Array]:
    """[outputs, inputs], rotated, as bytes plus 128 within the tile's limits; and the scales."""
    values = rotated(values)
    norms = largest_norms(values)
    peaks = np.maximum(values.max(1), -values.min(1))
    scales = np.maximum(np.maximum(peaks / 127, norms / Int8Product.weight_norm_limit), _TINY)
    values /= scales[:, None]
    values += 128.5
    return values.astype(np.uint8), scales


def quantize(matrix: Matrix, energy: Array, threads: Executor) -> Matrix:
    """`energy` is the `input_energy` of a typical text. Experts share it, and their smoothing."""
    outputs, inputs = matrix.panels * LANES, matrix.groups * LANES
    firsts, codes = range(0, outputs, SLICE_OUTPUTS), allocate_panels(outputs, inputs, np.uint8)

    def quantize_slice(first: int) -> Array:
        values, scales = quantize_rows(read_bfloat16(matrix.weights, first) * smoothing)
        fill_panels(codes, first, values)
        return scales

    smoothing = smoothing_for(matrix, energy, threads)
    scales = np.concatenate(list(threads.map(quantize_slice, firsts)))
    return replace(
        matrix,
        format=INT8,
        weights=codes,
        input_scales=matrix.input_scales / smoothing,
        output_scales=scales * matrix.output_scales,
    )
