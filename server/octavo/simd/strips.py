"""The int16 product of `tiles`, for part of a panel: one strip of 16 columns, and some steps.

Short texts and narrow heads would leave most of a whole panel empty.
"""

from numba import types
from numba.core import cgutils

from octavo.simd.llvm import (
    I64,
    Builder,
    Value,
    address,
    filled,
    primitive,
    read,
    write,
)
from octavo.simd.memory import LINE_BYTES
from octavo.simd.portable import FLOATS
from octavo.simd.target import TARGET
from octavo.simd.tiles import WHOLE_TILES, Int16Product
from octavo.simd.vector import VECTOR_BYTES, emit_rounded_bits, vector

_PRODUCT = Int16Product()
_OFFSETS = range(0, LINE_BYTES, TARGET.register_bytes)  # of a line's registers
_TALL = min(WHOLE_TILES, TARGET.tile[0] * TARGET.tile[1] // len(_OFFSETS))
_count = types.int64


@primitive(types.void, address, address, _count, address, _count, _count, _count)
def multiply_strip(
    b: Builder,
    sums: Value,
    operands: Value,
    rows: Value,
    strip: Value,
    line_stride: Value,
    first_step: Value,
    end_step: Value,
) -> None:
    """sums[rows, 16 of 64] += those steps of operands[rows] @ the strip.

    It may work on more rows, up to a multiple of WHOLE_TILES."""
    with cgutils.for_range_slice(b, I64(0), rows, I64(_TALL)) as (first, _):
        start = b.add(operands, b.mul(first, I64(_PRODUCT.operand_bytes)))
        own = [b.add(start, I64(row * _PRODUCT.operand_bytes)) for row in range(_TALL)]
        zero = _PRODUCT.sums_type(None)
        cells = [[cgutils.alloca_once_value(b, zero) for _ in _OFFSETS] for _ in own]
        with cgutils.for_range_slice(b, first_step, end_step, I64(1)) as (step, _):
            line = b.add(strip, b.mul(step, line_stride))
            columns = [read(b, _PRODUCT.sums_type, line, offset) for offset in _OFFSETS]
            for operand, row_cells in zip(own, cells, strict=True):
                inputs = b.add(operand, b.mul(step, I64(_PRODUCT.operand_step_bytes)))
                for cell, column in zip(row_cells, columns, strict=True):
                    b.store(_PRODUCT.accumulate(b, b.load(cell), inputs, column), cell)
        target = b.add(sums, b.mul(first, I64(VECTOR_BYTES)))
        for row, operand in enumerate(own):
            places = [row * VECTOR_BYTES + offset for offset in _OFFSETS]
            results = [
                _PRODUCT.finish(b, b.load(cell), operand, read(b, FLOATS, target, place))
                for cell, place in zip(cells[row], places, strict=True)
            ]
            for result, place in zip(results, places, strict=True):
                write(b, result, target, place)


@primitive(types.void, address, vector, vector)
def store_int16_pairs(b: Builder, target: Value, first: Value, second: Value) -> None:
    """One step of four strips, side by side: 64 columns of two successive inputs, rounded."""
    low, high = (emit_rounded_bits(b, x) for x in (first, second))
    write(b, b.or_(b.and_(low, filled(low, 0xFFFF)), b.shl(high, filled(high, 16))), target)
