"""From bfloat16 matrices to int8.

Three steps keep the error small. Smoothing moves each input channel's size between activations and
weights until they balance. A Hadamard rotation spreads what outliers remain over 64 channels. Then
weights get a scale per output, and activations, at run time, one per token and group of 64.
"""

import functools
from collections.abc import Iterator

import numpy as np

from octavo.backends.cpu.kernels.layout import INT8, Record
from octavo.backends.cpu.packing import SLICE_PANELS, to_panels
from octavo.backends.cpu.weights import Array, Weights, WeightsWriter
from octavo.simd.tiles import STRIPS, Int8Product
from octavo.simd.vector import LANES

_HADAMARD = (functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8).astype(np.float32)
_HALVES = np.array(
    [[lane % 4 // 2 == half for half in range(2)] for lane in range(LANES)], np.float32
)
# Of the median, added to each channel's energy: a short text leaves some channels unexercised.
_ENERGY_FLOOR = 0.3
# The first token lives in channels of its own, and every later token attends to it. Leaving it out
# of the energies doubles the error.
_FIRST_TOKEN_SHARE = 0.2
_TINY = 1e-20


def _float_slices(source: Weights, matrix: Record) -> Iterator[Array]:
    """The matrix as [outputs, inputs], some outputs at a time."""
    steps = matrix["groups"] * LANES // 2
    panels = source.array(
        matrix["weights"], np.uint32, matrix["panels"], STRIPS, steps, LANES // STRIPS
    )
    for first in range(0, len(panels), SLICE_PANELS):
        rows = panels[first : first + SLICE_PANELS].swapaxes(2, 3).reshape(-1, steps)
        yield np.left_shift(np.ascontiguousarray(rows).view(np.uint16), 16, dtype=np.uint32).view(
            np.float32
        )


def _smoothing(samples: Array, weight_energy: Array) -> Array:
    """What to multiply each input channel's weights by, and divide its activations by."""
    squares = np.square(samples, dtype=np.float64)
    shares = squares / (squares.sum(1, keepdims=True) + _TINY)
    inputs = shares.mean(0) + _FIRST_TOKEN_SHARE * shares[0]
    inputs += _ENERGY_FLOOR * np.median(inputs) + 1e-4 * inputs.mean() + _TINY
    weights = weight_energy + 1e-4 * weight_energy.mean(dtype=np.float64) + _TINY
    factors = (inputs / weights) ** 0.25
    # Activations have a scale per group anyway, so evening out the weights' groups is free.
    group_sizes = np.sqrt((weights * factors**2).reshape(-1, LANES).mean(1))
    smoothing: Array = factors / group_sizes.repeat(LANES) * np.sqrt(weights.mean())
    return smoothing.astype(np.float32)


def quantize_rows(values: Array) -> tuple[Array, Array]:
    """[outputs, inputs], rotated, as bytes plus 128 within the tile's limits; and the scales."""
    rotated = values.reshape(-1, LANES) @ _HADAMARD
    norms = np.sqrt((np.square(rotated) @ _HALVES).reshape(len(values), -1).max(1))
    rotated = rotated.reshape(values.shape)
    peaks = np.maximum(rotated.max(1), -rotated.min(1))
    scales = np.maximum(np.maximum(peaks / 127, norms / Int8Product.weight_norm_limit), _TINY)
    rotated /= scales[:, None]
    rotated += 128.5
    return rotated.astype(np.uint8), scales


def quantize(source: Weights, matrix: Record, samples: Array, writer: WeightsWriter) -> Record:
    """`samples` is the matrix's input [tokens, inputs] on a typical text."""
    outputs, inputs = matrix["panels"] * LANES, matrix["groups"] * LANES
    energies = [np.einsum("oi,oi->i", part, part) for part in _float_slices(source, matrix)]
    smoothing = _smoothing(samples, np.sum(energies, axis=0) / outputs)
    scales = []

    def panels() -> Iterator[Array]:
        for part in _float_slices(source, matrix):
            codes, part_scales = quantize_rows(part * smoothing)
            scales.append(part_scales)
            yield to_panels(codes)

    result = source.copy(matrix, ("biases", "output_gains"), writer)
    result["format"], result["weights"] = INT8, writer.write(panels())
    gains = source.array(matrix["input_gains"], np.float32, inputs)
    result["input_gains"] = writer.write_floats(gains / smoothing)
    factors = source.array(matrix["scales"], np.float32, outputs)
    result["scales"] = writer.write_floats(np.concatenate(scales) * factors)
    return result
