"""Multiplying by a panel that is stored as codes: see `simd.coded_tiles`."""

from octavo.backends.cpu.kernels.layout import Coding, Matrix
from octavo.simd import coded_tiles as tiles
from octavo.simd.coded_tiles import NarrowProduct, SpanProduct
from octavo.simd.compiler import entry, inline
from octavo.simd.memory import LINE_BYTES, prefetch_all
from octavo.simd.tiles import STRIPS, Place
from octavo.simd.vector import LANES

_NARROW_OPERAND_BYTES, _SPAN_OPERAND_BYTES = NarrowProduct.operand_bytes, SpanProduct.operand_bytes
_SHORTS_BYTES = 2 * LANES
_PREFETCH_GROUPS = 4


@entry
def narrow_product(
    matrix: Matrix, sums: int, operands: int, rows: int, count: int, panel: int, next_panel: int
) -> None:
    """sums[count, 64] += the first rows of operands[groups, rows] @ the panel"""
    wide, coding = tiles.wide_panel(), matrix.codings[panel]
    levels = coding.low_levels, coding.high_levels
    for group in range(matrix.groups):
        codes, scales = _locate(matrix, panel, group)
        later = _look_ahead(matrix, panel, next_panel, group)
        tiles.widen_byte_scales(wide, scales)
        inputs = operands + group * rows * _NARROW_OPERAND_BYTES
        tiles.multiply_narrow(sums, inputs, count, wide, codes, later, coding.bits, levels, 0)


@entry
def imported_product(
    matrix: Matrix, sums: int, operands: int, rows: int, count: int, panel: int, next_panel: int
) -> None:
    """As `narrow_product`."""
    wide, coding = tiles.wide_panel(), matrix.codings[panel]
    levels = coding.low_levels, coding.high_levels
    kind = coding.span + coding.has_offsets
    for group in range(matrix.groups):
        codes, scales = _locate(matrix, panel, group)
        later = _look_ahead(matrix, panel, next_panel, group)
        _widen_scales(coding, wide, scales)
        inputs = operands + group * rows * _SPAN_OPERAND_BYTES
        tiles.multiply_spans(sums, inputs, count, wide, codes, later, coding.bits, levels, kind)


@inline
def _widen_scales(coding: Coding, wide: int, scales: int) -> None:
    for first in range(0, LANES, 16):
        if first & (coding.span - 1) == 0:
            if first and first & (coding.scale_span - 1) == 0:
                scales += _SHORTS_BYTES << coding.has_offsets
            tiles.widen_short_scales(wide + first // 4 * LINE_BYTES, scales)
            if coding.has_offsets:
                tiles.widen_offsets(wide + first // 4 * LINE_BYTES, scales + _SHORTS_BYTES)


@inline
def _locate(matrix: Matrix, panel: int, group: int) -> tuple[Place, int]:
    """A group's codes, and its scales."""
    coding = matrix.codings[panel]
    start, size = matrix.weights + coding.start, 2 * coding.bits * LINE_BYTES
    stride = matrix.groups * size
    return (start + group * size, stride), start + STRIPS * stride + group * coding.scale_bytes


@inline
def _look_ahead(matrix: Matrix, panel: int, next_panel: int, group: int) -> Place:
    """Prefetches a later group's scales, and returns its codes for the product to prefetch."""
    group += _PREFETCH_GROUPS
    if group >= matrix.groups:
        panel, group = min(next_panel, matrix.panels - 1), group - matrix.groups
    codes, scales = _locate(matrix, panel, group)
    prefetch_all(scales, matrix.codings[panel].scale_bytes)
    return codes
