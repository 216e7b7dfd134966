"""The one matrix product that every kernel uses, for three kinds of number:

    sums[rows, 64] += operands[rows, 64] @ panel[64, 64]

`sums` is float32. A panel is four strips of 16 columns, which may lie any distance apart: memory
delivers several streams faster than one. A strip is a line for each step, in which a column's four
bytes hold successive inputs: four int8, or two int16 or bfloat16. An operand is 64 numbers and, for
integers, a trailer (see each class). A row's result does not depend on the rows beside it.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from octavo.simd.llvm import (
    F32,
    I16,
    I32,
    I64,
    Builder,
    Primitive,
    Value,
    address,
    call,
    emit_prefetch,
    filled,
    multiply_add,
    primitive,
    read,
    spread,
    viewed,
    write,
)
from octavo.simd.memory import LINE_BYTES
from octavo.simd.minifloats import multiply_byte_pairs
from octavo.simd.target import TARGET
from octavo.simd.vector import VECTOR_BYTES

STRIPS = 4
WHOLE_TILES = 12  # a number of rows that leaves no part of a tile, on any CPU

Place = tuple[int, int]  # of a panel: its address, and the distance between its strips

_WORDS, _FLOATS = ir.VectorType(I32, TARGET.lanes), ir.VectorType(F32, TARGET.lanes)


def broadcast(b: Builder, base: Value, offset: int = 0) -> Value:
    return viewed(b, spread(b, read(b, F32, base, offset), TARGET.lanes), I32)


def _fused_dot(b: Builder, instruction: str, sums: Value, x: Value, y: Value) -> Value:
    return call(b, f"llvm.x86.{instruction}.{8 * TARGET.register_bytes}", sums.type, sums, x, y)


def multiply_short_pairs(b: Builder, x: Value, y: Value) -> Value:
    """x86's PMADDWD: neighbouring 16-bit products, summed into 32 bits."""
    if TARGET.x86:
        name = "avx512.pmaddw.d.512" if TARGET.lanes == 16 else "avx2.pmadd.wd"
        return call(b, f"llvm.x86.{name}", _WORDS, viewed(b, x, I16), viewed(b, y, I16))
    x, y, half = viewed(b, x, I32), viewed(b, y, I32), _WORDS([16] * TARGET.lanes)
    low = b.mul(b.ashr(b.shl(x, half), half), b.ashr(b.shl(y, half), half))
    return b.add(low, b.mul(b.ashr(x, half), b.ashr(y, half)))


class Product(ABC):
    """How one kind of number is multiplied, a register at a time."""

    steps: int
    operand_bytes: int
    operand_step_bytes = 4
    sums_type: ir.VectorType  # they start at zero, which costs a CPU nothing

    @abstractmethod
    def accumulate(self, b: Builder, sums: Value, inputs: Value, columns: Value) -> Value:
        """One step. `inputs` is the address of the operand's part for this step."""

    @abstractmethod
    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        """`columns` is the address of their part of the first step."""


class Int8Product(Product):
    """Panels hold weights plus 128. Operands end with a float32 scale and a correction.

    Without VNNI, the products of each half of the inputs (see `half_totals`) are summed in 16 bits,
    which is nearly twice as fast as widening each pair. That is exact because the quantizers keep
    to the limits below: pairs cannot saturate, and by Cauchy-Schwarz a half's sum fits.
    """

    steps, operand_bytes = 16, 72
    scale_offset, correction_offset = 64, 68
    sums_type = _WORDS if TARGET.vnni else ir.VectorType(I16, 2 * TARGET.lanes)
    # Before rounding, which adds at most 1 to a pair and sqrt(32) / 2 to a half's norm.
    pair_limit, input_norm_limit, weight_norm_limit = 127, 169, 187

    def accumulate(self, b: Builder, sums: Value, inputs: Value, columns: Value) -> Value:
        row = broadcast(b, inputs)
        if TARGET.vnni:
            return _fused_dot(b, "avx512.vpdpbusd", sums, columns, row)
        if TARGET.x86:
            return b.add(sums, multiply_byte_pairs(b, columns, row))
        row, columns, byte = viewed(b, row, I16), viewed(b, columns, I16), filled(sums, 8)
        even = b.mul(b.ashr(b.shl(row, byte), byte), b.and_(columns, filled(sums, 255)))
        return b.add(sums, b.add(even, b.mul(b.ashr(row, byte), b.lshr(columns, byte))))

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        correction = broadcast(b, operand, self.correction_offset)
        sums = b.add(sums, viewed(b, correction, self.sums_type.element))
        scale = broadcast(b, operand, self.scale_offset)
        return _add_scaled(b, self.totals(b, sums, columns), scale, before)

    def totals(self, b: Builder, sums: Value, columns: Value) -> Value:
        whole = sums if TARGET.vnni else multiply_short_pairs(b, sums, filled(sums, 1))
        return b.sitofp(whole, _FLOATS)


def emit_correction(b: Builder, target: Value, first: Value, second: Value) -> None:
    """From the totals of an int8 operand's halves: minus what the weights' offset will add."""
    totals = [b.add(first, second)] if TARGET.vnni else [b.trunc(n, I16) for n in (first, second)]
    for half, total in enumerate(totals):
        write(b, b.mul(total, total.type(-128)), target, 2 * half)


@primitive(types.void, address, types.int32, types.int32)
def store_correction(b: Builder, operand: Value, first: Value, second: Value) -> None:
    emit_correction(b, b.add(operand, I64(Int8Product.correction_offset)), first, second)


class Int16Product(Product):
    """Operands end with a float32 scale. Panel values must be under 2048 in size."""

    steps, operand_bytes = 32, 160
    scale_offset = 128
    input_limit = 16383  # so that 64 products fit in 32 bits
    sums_type = _WORDS

    def accumulate(self, b: Builder, sums: Value, inputs: Value, columns: Value) -> Value:
        if TARGET.vnni:
            return _fused_dot(b, "avx512.vpdpwssd", sums, columns, broadcast(b, inputs))
        return b.add(sums, multiply_short_pairs(b, columns, broadcast(b, inputs)))

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        scale = broadcast(b, operand, self.scale_offset)
        return _add_scaled(b, b.sitofp(sums, _FLOATS), scale, before)


class Bfloat16Product(Product):
    """Operands are bfloat16 where the CPU multiplies those, and float32 elsewhere."""

    steps = 32
    operand_step_bytes = 4 if TARGET.bfloat16 else 8
    operand_bytes = steps * operand_step_bytes
    sums_type = _FLOATS

    def accumulate(self, b: Builder, sums: Value, inputs: Value, columns: Value) -> Value:
        if TARGET.bfloat16:
            return _fused_dot(b, "avx512bf16.dpbf16ps", sums, columns, broadcast(b, inputs))
        halves = b.shl(columns, filled(columns, 16)), b.and_(columns, filled(columns, -1 << 16))
        for index, half in enumerate(halves):
            row = broadcast(b, inputs, 4 * index)
            sums = multiply_add(b, viewed(b, row, F32), viewed(b, half, F32), sums)
        return sums

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        return b.fadd(sums, before)


def _add_scaled(b: Builder, sums: Value, scale: Value, before: Value) -> Value:
    return multiply_add(b, sums, viewed(b, scale, F32), before)


def _advance(b: Builder, base: Value, count: Value, size: int) -> Value:
    return b.add(base, b.mul(count, I64(size)))


class _Strips(NamedTuple):
    """Where the lines of four strips are."""

    start: Value
    strip_stride: Value
    step_stride: Value

    def line(self, b: Builder, strip: Value, step: Value) -> Value:
        offset = b.add(b.mul(strip, self.strip_stride), b.mul(step, self.step_stride))
        return b.add(self.start, offset)


def _emit_tile(
    b: Builder,
    product: Product,
    rows: int,
    sums: Value,
    operands: Value,
    panel: _Strips,
    later: _Strips,
) -> None:
    """A few rows against all 64 columns, as many strips at a time as stay in registers."""
    tall, wide = TARGET.tile
    per_strip = LINE_BYTES // TARGET.register_bytes
    strips = max(n for n in (1, 2, 4) if n * per_strip * rows <= tall * wide)
    row_operands = [b.add(operands, I64(row * product.operand_bytes)) for row in range(rows)]
    with cgutils.for_range_slice(b, I64(0), I64(STRIPS), I64(strips)) as (first, _):
        zeros = [product.sums_type(None)] * strips * per_strip
        cells = [[cgutils.alloca_once_value(b, zero) for zero in zeros] for _ in row_operands]
        with cgutils.for_range(b, I64(product.steps)) as step:
            columns = []
            for strip in (b.add(first, I64(n)) for n in range(strips)):
                emit_prefetch(b, later.line(b, strip, step.index))
                line = panel.line(b, strip, step.index)
                columns += [
                    read(b, _WORDS, line, n * TARGET.register_bytes) for n in range(per_strip)
                ]
            for operand, row_cells in zip(row_operands, cells, strict=True):
                inputs = _advance(b, operand, step.index, product.operand_step_bytes)
                for cell, column in zip(row_cells, columns, strict=True):
                    b.store(product.accumulate(b, b.load(cell), inputs, column), cell)
        target = _advance(b, sums, first, LINE_BYTES)
        tops = [
            b.add(panel.line(b, b.add(first, I64(strip)), I64(0)), I64(n * TARGET.register_bytes))
            for strip in range(strips)
            for n in range(per_strip)
        ]
        for row, operand in enumerate(row_operands):
            offsets = range(row * VECTOR_BYTES, (row + 1) * VECTOR_BYTES, TARGET.register_bytes)
            results = [
                product.finish(b, b.load(cell), operand, read(b, _FLOATS, target, offset), top)
                for cell, top, offset in zip(cells[row], tops, offsets, strict=False)
            ]
            # Stored last, or the operand's scale would be read again after each store.
            for result, offset in zip(results, offsets, strict=False):
                write(b, result, target, offset)


def emit_product(
    b: Builder,
    product: Product,
    sums: Value,
    operands: Value,
    rows: Value,
    panel: list[Value],
    later: list[Value],
    size: Value,
) -> None:
    """`panel` is an address and the distance between strips. So is `later`: `size` bytes of each
    of its strips are prefetched, evenly, so that memory and arithmetic overlap."""
    tall = TARGET.tile[0]
    strips = _Strips._make([*panel, I64(LINE_BYTES)])
    steps = b.mul(b.udiv(b.add(rows, I64(tall - 1)), I64(tall)), I64(product.steps))
    pace = b.zext(b.udiv(b.trunc(size, I32), b.trunc(steps, I32)), I64)
    ahead = _Strips._make([*later, pace])

    def tile(count: int, first: Value) -> None:
        row_sums = _advance(b, sums, first, VECTOR_BYTES)
        row_operands = _advance(b, operands, first, product.operand_bytes)
        steps_before = b.mul(b.udiv(first, I64(tall)), I64(product.steps))
        own = ahead._replace(start=ahead.line(b, I64(0), steps_before))
        _emit_tile(b, product, count, row_sums, row_operands, strips, own)

    left_over = b.urem(rows, I64(tall))
    whole = b.sub(rows, left_over)
    with cgutils.for_range_slice(b, I64(0), whole, I64(tall)) as (first, _):
        tile(tall, first)
    for count in range(1, tall):
        with b.if_then(b.icmp_unsigned("==", left_over, I64(count))):
            tile(count, whole)


def _multiplier(product: Product) -> Primitive:
    count, place = types.int64, types.UniTuple(types.int64, 2)

    @primitive(types.void, address, address, count, place, place, count)
    def multiply(
        b: Builder,
        sums: Value,
        operands: Value,
        rows: Value,
        panel: Value,
        later: Value,
        size: Value,
    ) -> None:
        here, ahead = cgutils.unpack_tuple(b, panel), cgutils.unpack_tuple(b, later)
        emit_product(b, product, sums, operands, rows, here, ahead, size)

    return multiply


multiply_int8 = _multiplier(Int8Product())
multiply_int16 = _multiplier(Int16Product())
multiply_bfloat16 = _multiplier(Bfloat16Product())
