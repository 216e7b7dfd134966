"""Turning vectors into operands of the matrix product, in any format."""

from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.layout import BFLOAT16, IMPORTED, INT16, NARROW, PAGE_INT8, Matrix
from octavo.simd.coded_tiles import NarrowProduct, SpanProduct, store_span_trailers
from octavo.simd.compiler import inline, kernel
from octavo.simd.memory import store_float
from octavo.simd.minifloats import store_bfloat16_operand
from octavo.simd.page_tiles import SIZE_LIMIT, PageProduct, store_page_operand
from octavo.simd.target import TARGET
from octavo.simd.tiles import (
    Bfloat16Product,
    Int8Product,
    Int16Product,
    store_int8_operand,
)
from octavo.simd.vector import (
    VECTOR_BYTES,
    Vector,
    absolute,
    hadamard,
    largest,
    largest_half,
    largest_half_of_16,
    largest_pair,
    load,
    maximum,
    nearest_integer,
    splat,
    store,
    store_int8,
    store_int16,
    swap_eights,
    swap_fours,
    swap_neighbours,
    swap_sixteens,
    swap_twos,
    total,
)

_PRODUCTS = Int8Product, PageProduct, Int16Product, Bfloat16Product, NarrowProduct, SpanProduct
OPERAND_BYTES = tuple(product.operand_bytes for product in _PRODUCTS)
PANEL_BYTES = tuple(product.steps * VECTOR_BYTES for product in _PRODUCTS[:NARROW])
LARGEST_OPERAND_BYTES = VECTOR_BYTES  # in any format, for any instruction set
_NATIVE_BFLOAT16 = TARGET.bfloat16

_PER_PAIR = np.float32(1 / Int8Product.pair_limit)
_PER_NORM = np.float32(1 / Int8Product.input_norm_limit)
_PER_SIZE = np.float32(1 / SIZE_LIMIT)
_PER_INT16, _INT16_SCALE = np.float32(1 / Int16Product.input_limit), Int16Product.scale_offset
ONE, TINY = np.float32(1), np.float32(1e-30)


@inline
def panel_start(matrix: Matrix, panel: int) -> int:
    if matrix.format >= NARROW:
        return int(matrix.weights + matrix.codings[panel].start)
    return int(matrix.weights + panel * matrix.groups * PANEL_BYTES[matrix.format])


@inline
def at_least(number: Vector, floor: Vector) -> Vector:
    """Unlike `max`, keeps a NaN, which must reach the logits to be noticed."""
    return floor if number < floor else number


@inline
def write_operand(number_format: int, target: int, x: Vector) -> None:
    """For the formats that attention multiplies in."""
    store_operand(number_format, target, x, operand_scale(number_format, absolute(x)))


@inline
def _scale_for_pairs(sizes: Vector) -> Any:
    """The least at which no two neighbours' products overflow their 16-bit sum."""
    return max(largest_pair(sizes) * _PER_PAIR, TINY)


@inline
def operand_scale(number_format: int, sizes: Vector) -> Any:
    if number_format == PAGE_INT8:
        return at_least(largest_half_of_16(sizes) * _PER_SIZE, _scale_for_pairs(sizes))
    return at_least(largest(sizes) * _PER_INT16, TINY) if number_format == INT16 else ONE


@inline
def store_operand(number_format: int, target: int, x: Vector, scale: Any) -> None:
    if number_format == PAGE_INT8:
        store_page_operand(target, x, scale)
    elif number_format == INT16:
        store_int16(target, x * (ONE / scale))
        store_float(target + _INT16_SCALE, scale)
    elif _NATIVE_BFLOAT16:
        store_bfloat16_operand(target, x)
    else:
        store(target, x)


@kernel
def write_input(matrix: Matrix, operands: int, group: int, row: int, rows: int, x: Vector) -> None:
    """Make `x` one group of one row of the matrix's input."""
    target = operands + (group * rows + row) * OPERAND_BYTES[matrix.format]
    x *= load(matrix.input_scales + group * VECTOR_BYTES)
    if matrix.format == IMPORTED:
        _write_spans(target, x)
    elif matrix.format == BFLOAT16:
        write_operand(BFLOAT16, target, x)
    else:
        _write_int8(target, hadamard(x))


@inline
def _write_int8(target: int, x: Vector) -> None:
    least = _scale_for_pairs(absolute(x))
    store_int8_operand(target, x, at_least(np.sqrt(largest_half(x * x)) * _PER_NORM, least))


@inline
def _write_spans(target: int, x: Vector) -> None:
    peaks = maximum(absolute(x), absolute(x + swap_neighbours(x))) * _PER_PAIR
    scales = maximum(peaks, _half_totals_of_16(absolute(x)) * _PER_SIZE)
    scales = maximum(scales, swap_sixteens(scales))
    scales = maximum(scales, swap_eights(scales))
    scales = maximum(scales, swap_fours(scales))
    scales = maximum(scales, swap_twos(scales))
    scales = maximum(maximum(scales, swap_neighbours(scales)), splat(TINY))
    codes = nearest_integer(x / scales)
    store_int8(target, codes)
    keeping_nan = scales + total(x) * np.float32(0)
    store_span_trailers(target, keeping_nan, _half_totals_of_16(codes))


@inline
def _half_totals_of_16(x: Vector) -> Vector:
    x += swap_neighbours(x)
    x += swap_fours(x)
    return x + swap_eights(x)
