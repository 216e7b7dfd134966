"""RMS norm of `size` values, whose groups lie `stride` bytes apart from `first` on."""

from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.layout import ceil_divide
from octavo.backends.cpu.kernels.operands import ONE
from octavo.simd.compiler import kernel
from octavo.simd.vector import LANES, VECTOR_BYTES, load, splat, store, total


@kernel
def inverse_rms(first: int, stride: int, size: int, epsilon: Any) -> Any:
    squares = splat(0)
    for group in range(ceil_divide(size, LANES)):
        x = load(first + group * stride)
        squares += x * x
    return ONE / np.sqrt(total(squares) / np.float32(size) + epsilon)


@kernel
def normalize_in_place(first: int, stride: int, size: int, epsilon: float, weights: int) -> None:
    scale = inverse_rms(first, stride, size, epsilon)
    for group in range(ceil_divide(size, LANES)):
        target = first + group * stride
        store(target, load(target) * scale * load(weights + group * VECTOR_BYTES))
