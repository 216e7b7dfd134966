"""The one matrix product that every kernel uses, for three kinds of number:

    sums[rows, 64] += operands[rows, 64] @ panel[64, 64]

`sums` is float32. A panel is four strips of 16 columns, which may lie any distance apart: memory
delivers several streams faster than one. A strip is a line for each step, in which a column's four
bytes hold successive inputs: four int8, or two int16 or bfloat16. An operand is 64 numbers and, for
integers, a trailer (see each class). A row's result does not depend on the rows beside it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from octavo.simd import amx
from octavo.simd.instructions import INSTRUCTIONS
from octavo.simd.llvm import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Primitive,
    Value,
    address,
    emit_prefetch,
    filled,
    multiply_add,
    primitive,
    read,
    spread,
    stack_room,
    viewed,
    write,
)
from octavo.simd.memory import LINE_BYTES
from octavo.simd.portable import FLOATS, SHORTS, WORDS
from octavo.simd.target import TARGET
from octavo.simd.vector import LANES, VECTOR_BYTES, emit_rounded_bits, fold_across, narrowed, vector
from octavo.simd.x86 import add_bfloat16_products

STRIPS = 4
WHOLE_TILES = 12  # a number of rows that leaves no part of a tile, on any CPU
MOST_ROWS_WITHOUT_AMX = 8  # for more, its 16 rows take less time than VNNI's own

Place = tuple[int, int]  # of a panel: its address, and the distance between its strips

_broadcast = INSTRUCTIONS.broadcast


class Product(ABC):
    """How one kind of number is multiplied, a register at a time."""

    steps: int
    operand_bytes: int
    operand_step_bytes = 4
    suits_amx = False
    sums_type: ir.VectorType  # they start at zero, which costs a CPU nothing
    run_steps = 1

    def open_run(self, b: Builder, sums: Value, operand: Value, run: Value) -> Value:
        """What the next `run_steps` steps accumulate into."""
        return sums

    def close_run(self, b: Builder, sums: Value, accumulated: Value) -> Value:
        return accumulated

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

    Without `byte_dot`, the products of each half of the inputs (see `largest_half`) are summed in
    16 bits, which is nearly twice as fast as widening each pair. That is exact: the quantizers
    keep to the limits below: pairs cannot saturate, and by Cauchy-Schwarz a half's sum fits.
    """

    steps, operand_bytes, suits_amx = 16, 72, True
    scale_offset, correction_offset = 64, 68
    sums_type = WORDS if TARGET.byte_dot else SHORTS
    # Before rounding, which adds at most 1 to a pair and sqrt(32) / 2 to a half's norm.
    pair_limit, input_norm_limit, weight_norm_limit = 127, 169, 187
    # Inputs that lie so far apart share a sum, and so a correction.
    shared_distances: tuple[int, ...] = (
        (32, 16, 8, 4, 2, 1) if TARGET.byte_dot else (32, 16, 8, 4, 1)
    )

    def accumulate(self, b: Builder, sums: Value, inputs: Value, columns: Value) -> Value:
        return INSTRUCTIONS.add_byte_products(b, sums, columns, _broadcast(b, inputs))

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        correction = _broadcast(b, operand, self.correction_offset)
        sums = b.add(sums, viewed(b, correction, self.sums_type.element))
        scale = _broadcast(b, operand, self.scale_offset)
        return add_scaled(b, self.totals(b, sums, columns), scale, before)

    def totals(self, b: Builder, sums: Value, columns: Value) -> Value:
        if not TARGET.byte_dot:
            sums = INSTRUCTIONS.multiply_short_pairs(b, sums, filled(sums, 1))
        return b.sitofp(sums, FLOATS)


def emit_corrections(b: Builder, target: Value, totals: Value) -> None:
    """From the totals of the inputs that share a sum: minus what the weights' offset will add."""
    totals = totals if TARGET.byte_dot else narrowed(b, totals, I16)
    write(b, b.mul(totals, filled(totals, -INSTRUCTIONS.byte_offset)), target)


def operand_storer(product: Int8Product) -> Primitive:
    @primitive(types.void, address, vector, types.float32)
    def store_operand(b: Builder, target: Value, x: Value, scale: Value) -> None:
        codes = emit_rounded_bits(b, b.fmul(x, spread(b, b.fdiv(F32(1), scale), LANES)))
        write(b, narrowed(b, codes, I8), target)
        write(b, scale, target, product.scale_offset)
        # What the codes have above their low bits overflows out of the corrections.
        totals = fold_across(b, codes, b.add, *product.shared_distances)
        emit_corrections(b, b.add(target, I64(product.correction_offset)), totals)

    return store_operand


store_int8_operand = operand_storer(Int8Product())


class Int16Product(Product):
    """Operands end with a float32 scale. Panel values must be under 2048 in size."""

    steps, operand_bytes = 32, 160
    scale_offset = 128
    input_limit = 16383  # so that 64 products fit in 32 bits
    sums_type = WORDS

    def accumulate(self, b: Builder, sums: Value, inputs: Value, columns: Value) -> Value:
        return INSTRUCTIONS.add_short_products(b, sums, columns, _broadcast(b, inputs))

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        scale = _broadcast(b, operand, self.scale_offset)
        return add_scaled(b, b.sitofp(sums, FLOATS), scale, before)


class Bfloat16Product(Product):
    """Operands are bfloat16 where the CPU multiplies those, and float32 elsewhere."""

    steps = 32
    operand_step_bytes = 4 if TARGET.bfloat16 else 8
    operand_bytes = steps * operand_step_bytes
    sums_type = FLOATS

    def accumulate(self, b: Builder, sums: Value, inputs: Value, columns: Value) -> Value:
        if TARGET.bfloat16:
            return add_bfloat16_products(b, sums, columns, _broadcast(b, inputs))
        halves = b.shl(columns, filled(columns, 16)), b.and_(columns, filled(columns, -1 << 16))
        for index, half in enumerate(halves):
            row = _broadcast(b, inputs, 4 * index)
            sums = multiply_add(b, viewed(b, row, F32), viewed(b, half, F32), sums)
        return sums

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        return b.fadd(sums, before)


def add_scaled(b: Builder, sums: Value, scale: Value, before: Value) -> Value:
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

    def skipping(self, b: Builder, steps: Value) -> "_Strips":
        return self._replace(start=self.line(b, I64(0), steps))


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
        own_strips = [b.add(first, I64(n)) for n in range(strips)]
        with cgutils.for_range(b, I64(product.steps // product.run_steps)) as run:
            open_sums = [
                [product.open_run(b, b.load(cell), operand, run.index) for cell in own]
                for operand, own in zip(row_operands, cells, strict=True)
            ]
            first_step = b.mul(run.index, I64(product.run_steps))
            here, ahead = panel.skipping(b, first_step), later.skipping(b, first_step)
            for step in range(product.run_steps):
                columns = _read_step(b, here, ahead, own_strips, I64(step))
                for operand, own in zip(row_operands, open_sums, strict=True):
                    inputs = _advance(
                        b, operand, b.add(first_step, I64(step)), product.operand_step_bytes
                    )
                    own[:] = map(partial(product.accumulate, b), own, repeat(inputs), columns)
            for cell, total in zip(chain(*cells), chain(*open_sums), strict=True):
                b.store(product.close_run(b, b.load(cell), total), cell)
        target = _advance(b, sums, first, LINE_BYTES)
        tops = [
            b.add(panel.line(b, b.add(first, I64(strip)), I64(0)), I64(n * TARGET.register_bytes))
            for strip in range(strips)
            for n in range(per_strip)
        ]
        for row, operand in enumerate(row_operands):
            own = b.add(target, I64(row * VECTOR_BYTES))
            _finish_row(b, product, [b.load(cell) for cell in cells[row]], operand, own, tops)


def _read_step(
    b: Builder, panel: _Strips, later: _Strips, strips: list[Value], step: Value
) -> list[Value]:
    registers = []
    for strip in strips:
        emit_prefetch(b, later.line(b, strip, step))
        line = panel.line(b, strip, step)
        registers += [read(b, WORDS, line, n) for n in range(0, LINE_BYTES, TARGET.register_bytes)]
    return registers


def _finish_row(
    b: Builder,
    product: Product,
    totals: list[Value],
    operand: Value,
    target: Value,
    tops: list[Value],
) -> None:
    """Adds registers of totals to those at `target`. `tops` are their columns' first steps."""
    size = TARGET.register_bytes
    results = [
        product.finish(b, total, operand, read(b, FLOATS, target, n * size), top)
        for n, (total, top) in enumerate(zip(totals, tops, strict=True))
    ]
    # Stored last, or the operand's scale would be read again after each store.
    for n, result in enumerate(results):
        write(b, result, target, n * size)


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
    strips = _Strips._make([*panel, I64(LINE_BYTES)])
    work = _PanelProduct(b, product, sums, operands, rows, strips, later, size)
    if not (TARGET.amx and product.suits_amx):
        work.emit_in_registers()
        return
    with b.if_else(b.icmp_unsigned(">", rows, I64(MOST_ROWS_WITHOUT_AMX))) as (many, few):
        with many:
            work.emit_in_amx()
        with few:
            work.emit_in_registers()


@dataclass(frozen=True)
class _PanelProduct:
    """The arguments of `emit_product`."""

    b: Builder
    product: Product
    sums: Value
    operands: Value
    rows: Value
    strips: _Strips
    later: list[Value]
    size: Value

    def emit_in_amx(self) -> None:
        """While one tile of rows is multiplied, the one before it is scaled. The last tile may read
        operands past `rows`, and never uses them."""
        b, rows, tall = self.b, self.rows, I64(amx.TILE_ROWS)
        tops = [self.strips.line(b, I64(strip), I64(0)) for strip in range(STRIPS)]
        integers = stack_room(b, amx.TILE_ROWS * VECTOR_BYTES)
        ahead = _Strips._make([*self.later, I64(1)])
        share = b.udiv(self.size, b.udiv(b.add(rows, I64(amx.TILE_ROWS - 1)), tall))

        def start(tile: Value) -> None:
            _, operands = self._row(b.mul(tile, tall))
            amx.start_products(b, operands, self.product.operand_bytes, tops)
            first = b.mul(tile, share)
            with cgutils.for_range_slice(b, first, b.add(first, share), I64(LINE_BYTES)) as (at, _):
                for strip in range(STRIPS):
                    emit_prefetch(b, ahead.line(b, I64(strip), at))

        start(I64(0))
        with cgutils.for_range_slice(b, I64(0), rows, tall) as (first, tile):
            amx.store_products(b, integers)
            is_last = b.icmp_unsigned(">=", b.add(first, tall), rows)
            with b.if_then(b.not_(is_last)):
                start(b.add(tile, I64(1)))
            with cgutils.for_range(b, b.select(is_last, b.sub(rows, first), tall)) as row:
                source = _advance(b, integers, row.index, VECTOR_BYTES)
                totals = [read(b, WORDS, source, strip * LINE_BYTES) for strip in range(STRIPS)]
                target, operand = self._row(b.add(first, row.index))
                _finish_row(b, self.product, totals, operand, target, tops)

    def emit_in_registers(self) -> None:
        b, product, tall = self.b, self.product, TARGET.tile[0]
        steps = b.mul(b.udiv(b.add(self.rows, I64(tall - 1)), I64(tall)), I64(product.steps))
        pace = b.zext(b.udiv(b.trunc(self.size, I32), b.trunc(steps, I32)), I64)
        ahead = _Strips._make([*self.later, pace])

        def tile(count: int, first: Value) -> None:
            steps_before = b.mul(b.udiv(first, I64(tall)), I64(product.steps))
            own = ahead.skipping(b, steps_before)
            _emit_tile(b, product, count, *self._row(first), self.strips, own)

        left_over = b.urem(self.rows, I64(tall))
        whole = b.sub(self.rows, left_over)
        with cgutils.for_range_slice(b, I64(0), whole, I64(tall)) as (first, _):
            tile(tall, first)
        for count in range(1, tall):
            with b.if_then(b.icmp_unsigned("==", left_over, I64(count))):
                tile(count, whole)

    def _row(self, index: Value) -> tuple[Value, Value]:
        """The addresses of its sums and its operand."""
        sums = _advance(self.b, self.sums, index, VECTOR_BYTES)
        return sums, _advance(self.b, self.operands, index, self.product.operand_bytes)


def multiplier(product: Product) -> Primitive:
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


multiply_int8 = multiplier(Int8Product())
multiply_int16 = multiplier(Int16Product())
multiply_bfloat16 = multiplier(Bfloat16Product())
