"""Between matrices of [outputs, inputs] and the panels of `simd.tiles`.

Those are uint32 [panels, strips, steps, 16 columns], each entry four bytes of successive inputs.
"""

import functools

import numpy as np
import numpy.typing as npt

from octavo.models.formats.tensors import Array
from octavo.simd.memory import allocate
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import LANES

SLICE_OUTPUTS = 2 * LANES  # worked on at a time, which stay in the CPU's cache
HADAMARD = (functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8).astype(np.float32)


def allocate_panels(outputs: int, inputs: int, dtype: npt.DTypeLike) -> Array:
    steps = inputs * np.dtype(dtype).itemsize // 4
    return allocate((outputs // LANES, STRIPS, steps, LANES // STRIPS), np.uint32)


def fill_panels(panels: Array, first_output: int, values: Array) -> None:
    words = np.ascontiguousarray(values).view(np.uint32)
    own = panels[first_output // LANES :][: len(values) // LANES]
    own[:] = words.reshape(len(own), STRIPS, LANES // STRIPS, -1).swapaxes(2, 3)


def read_bfloat16(panels: Array, first_output: int) -> Array:
    """One slice of the outputs, as float32 [outputs, inputs]."""
    own = panels[first_output // LANES :][: SLICE_OUTPUTS // LANES]
    bits = np.ascontiguousarray(own.swapaxes(2, 3)).view(np.uint16).reshape(len(own) * LANES, -1)
    return widen_bfloat16(bits)


def read_columns(panels: Array) -> Array:
    """Of bfloat16, as float32 [groups, panels, 64 inputs, 64 outputs]."""
    words = panels.reshape(len(panels), STRIPS, -1, LANES // 2, LANES // STRIPS)
    words = np.ascontiguousarray(words.transpose(2, 0, 3, 1, 4)).reshape(-1, LANES)
    pairs = np.stack([words << 16, words & 0xFFFF0000], 1)
    return pairs.view(np.float32).reshape(-1, len(panels), LANES, LANES)


def rotated(values: Array) -> Array:
    """Each 64 of the last axis, as `simd.vector.hadamard` does it."""
    groups: Array = values.reshape(-1, LANES) @ HADAMARD
    return groups.reshape(values.shape)


def widen_bfloat16(bits: Array) -> Array:
    """Serving does without ml_dtypes, whose import takes most of a second."""
    values: Array = np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    return values
