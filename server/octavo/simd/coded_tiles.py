"""Weights as codes of 2 to 8 bits: widening them into an int8 panel, and multiplying by that.

A weight is level * scale + offset. A code of up to four bits indexes a table of int8 levels, and a
wider one is its level plus half the number of codes. A column has a scale, and perhaps an offset,
for each span of 64, 32 or 16 inputs. Scales are integers, which CPUs without `byte_dot` apply for
nothing as they widen their sums. The others get the same bits from one rounded multiplication.

A strip's 16 steps are stored as planes, one for each power of two in the codes' width, from their
low bits up. A plane of n bits is 2n lines, and step s is at bit n * (s // 2n) of line s % 2n.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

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
    shuffle,
    stack_room,
    viewed,
    write,
)
from octavo.simd.memory import LINE_BYTES
from octavo.simd.portable import FLOATS, SHORTS, WORDS
from octavo.simd.target import TARGET
from octavo.simd.tiles import (
    STRIPS,
    Int8Product,
    emit_corrections,
    emit_product,
)
from octavo.simd.vector import LANES, fold, vector

WIDTHS = 2, 3, 4, 5, 6, 8
TABLE_BITS = 4
STEPS = Int8Product.steps
OFFSET_UNIT = 16  # of a stored offset, where a scale's is one

# A wide panel is an int8 one. Past each span's first line lie its columns' scales and offsets.
WIDE_STRIP_BYTES = STEPS * LINE_BYTES
_SCALES = STRIPS * WIDE_STRIP_BYTES
_OFFSETS = _SCALES + LINE_BYTES

_REGISTERS = LINE_BYTES // TARGET.register_bytes  # in a line


def planes(bits: int) -> list[int]:
    return [size for size in (8, 4, 2, 1) if bits & size]


@primitive(address)
def wide_panel(b: Builder) -> Value:
    """Room for one, on the stack."""
    return stack_room(b, 2 * _SCALES)


def _widen_columns(
    b: Builder, target: Value, source: Value, kind: ir.Type, convert: Callable[[Value], Value]
) -> None:
    """64 signed integers, each extended to 32 bits and converted, into a line of each strip."""
    for column in range(0, LANES, TARGET.lanes):
        x = read(b, ir.VectorType(kind, TARGET.lanes), source, column * kind.width // 8)
        strip, within = divmod(4 * column, LINE_BYTES)
        write(b, convert(b.sext(x, WORDS)), target, strip * WIDE_STRIP_BYTES + within)


def _as_scales(b: Builder, x: Value) -> Value:
    """Floats, or else 16 bits in both halves of a word."""
    if TARGET.byte_dot:
        return b.sitofp(x, FLOATS)
    return shuffle(b, viewed(b, x, I16), [n & ~1 for n in range(SHORTS.count)])


@primitive(types.void, address, address)
def widen_byte_scales(b: Builder, span: Value, source: Value) -> None:
    """A byte is a sign, three bits of exponent and four of mantissa: 16 to 3968."""

    def convert(x: Value) -> Value:
        mantissa = b.or_(b.and_(x, filled(x, 15)), filled(x, 16))
        size = b.shl(mantissa, b.and_(b.lshr(x, filled(x, 4)), filled(x, 7)))
        return _as_scales(b, b.select(b.icmp_signed("<", x, filled(x, 0)), b.neg(size), size))

    _widen_columns(b, b.add(span, I64(_SCALES)), source, I8, convert)


@primitive(types.void, address, address)
def widen_short_scales(b: Builder, span: Value, source: Value) -> None:
    _widen_columns(b, b.add(span, I64(_SCALES)), source, I16, lambda x: _as_scales(b, x))


@primitive(types.void, address, address)
def widen_offsets(b: Builder, span: Value, source: Value) -> None:
    _widen_columns(b, b.add(span, I64(_OFFSETS)), source, I16, lambda x: b.sitofp(x, FLOATS))


class NarrowProduct(Int8Product):
    """One span, of an int8 operand. Levels keep to a limit under which any are safe."""

    level_limit = 33  # 32 of these have a norm of `weight_norm_limit`

    def totals(self, b: Builder, sums: Value, columns: Value) -> Value:
        if TARGET.byte_dot:
            return b.fmul(b.sitofp(sums, FLOATS), read(b, FLOATS, columns, _SCALES))
        totals = INSTRUCTIONS.multiply_short_pairs(b, sums, read(b, SHORTS, columns, _SCALES))
        return b.sitofp(totals, FLOATS)


class SpanProduct(NarrowProduct):
    """A span of 16 or 32 inputs that were not rotated, with a scale for each 32.

    Each 16 inputs have their trailer 64 bytes past their start: the scale, their correction and
    their total. The last word is for a span of 32: its correction, and in the next trailer its
    total. The inputs keep to `SIZE_LIMIT`, so 16-bit sums hold any levels over 16 of them, and
    those up to `level_limit` over 32.
    """

    operand_bytes, suits_amx = 128, False
    level_limit = 64

    def __init__(self, inputs: int, has_offsets: bool) -> None:
        self.steps, self._has_offsets = inputs // 4, has_offsets
        self.correction_offset, self.total_offset = (68, 72) if inputs == 16 else (76, 92)

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        result = super().finish(b, sums, operand, before, columns)
        if not self._has_offsets:
            return result
        total = viewed(b, INSTRUCTIONS.broadcast(b, operand, self.total_offset), F32)
        return multiply_add(b, read(b, FLOATS, columns, _OFFSETS), total, result)


@primitive(types.void, address, vector, vector)
def store_span_trailers(b: Builder, operand: Value, scales: Value, totals: Value) -> None:
    """Each lane of `totals` has the total of its half of 16 codes."""
    for first in range(0, LANES, 16):
        scale, start = b.extract_element(scales, I32(first)), b.add(operand, I64(first))
        write(b, scale, start, SpanProduct.scale_offset)
        halves = shuffle(b, totals, [first, first + 2])
        for inputs in (16, 32) if first % 32 == 0 else (16,):
            if inputs == 32:
                halves = b.fadd(halves, shuffle(b, totals, [first + 16, first + 18]))
            product, whole = SpanProduct(inputs, True), fold(b, halves, b.fadd, 1)
            shared = whole if TARGET.byte_dot else halves
            place = b.add(start, I64(product.correction_offset))
            emit_corrections(b, place, b.fptosi(shared, ir.VectorType(I32, shared.type.count)))
            total = b.fmul(b.extract_element(whole, I32(0)), b.fmul(scale, F32(OFFSET_UNIT)))
            write(b, total, start, product.total_offset)


class _Register(NamedTuple):
    """One register's columns of a strip."""

    strip: Value
    index: Value  # in a line

    def strip_at(self, b: Builder, place: list[Value]) -> Value:
        """`place` is an address and the distance between strips."""
        return b.add(place[0], b.mul(self.strip, place[1]))

    def at(self, b: Builder, place: list[Value]) -> Value:
        return b.add(self.strip_at(b, place), b.mul(self.index, I64(TARGET.register_bytes)))


@contextlib.contextmanager
def _each_register(b: Builder) -> Iterator[_Register]:
    with cgutils.for_range(b, I64(STRIPS * _REGISTERS)) as turn:
        yield _Register(b.urem(turn.index, I64(STRIPS)), b.udiv(turn.index, I64(STRIPS)))


def _emit_levels(b: Builder, bits: int, source: Value, table: Value) -> Iterator[Value]:
    """A register of the int8 panel, for each step."""
    lines = [read(b, SHORTS, source, n * LINE_BYTES) for n in range(2 * bits)]

    def field(line: int, first: int, size: int, low: int = 0) -> Value:
        """So many bits of each byte, moved from `first` up to `low` up."""
        x = lines[line]
        if first != low:
            x = (b.lshr if first > low else b.shl)(x, filled(x, abs(first - low)))
        return viewed(b, b.and_(x, filled(x, 0x0101 * (2**size - 1 << low))), I8)

    for step in range(STEPS):
        size, *higher = planes(bits)
        place, line = divmod(step, 2 * size)
        codes = field(line, place * size, size)
        for extra in higher:
            place, line = divmod(step, 2 * extra)
            if bits <= TABLE_BITS:
                codes = b.or_(codes, field(2 * size + line, place * extra, extra, size))
                continue
            # Several steps share a half of each byte, and a table picks out each one's part.
            half, first = divmod(place * extra, 4)
            parts = [(n >> first) % 2**extra * 2**size + 128 - 2 ** (bits - 1) for n in range(16)]
            entries = codes.type(parts * (TARGET.register_bytes // 16))
            codes = b.add(
                codes, INSTRUCTIONS.look_up_bytes(b, entries, field(2 * size + line, 4 * half, 4))
            )
        yield INSTRUCTIONS.look_up_bytes(b, table, codes) if bits <= TABLE_BITS else codes


def _table(b: Builder, levels: Value) -> Value:
    words = ir.VectorType(I64, 2)(None)
    for n, word in enumerate(cgutils.unpack_tuple(b, levels)):
        words = b.insert_element(words, word, I32(n))
    return viewed(b, shuffle(b, words, [0, 1] * (TARGET.register_bytes // 16)), I8)


def _cases[Case](b: Builder, key: Value, cases: Mapping[int, Case]) -> Iterator[Case]:
    """A branch for each, in which the caller emits its code."""
    for own, case in cases.items():
        with b.if_then(b.icmp_unsigned("==", key, I64(own))):
            yield case


@dataclass(frozen=True)
class _Multiplication:
    """Of one group of one panel. Places are an address and the distance between strips."""

    b: Builder
    widths: Mapping[int, int]
    products: Mapping[int, NarrowProduct]
    sums: Value
    operands: Value
    wide: list[Value]
    codes: list[Value]
    later: list[Value]
    bits: Value
    table: Value
    kind: Value

    def emit_one_row(self, register: _Register) -> None:
        """Levels never leave the registers. Sums for each 16 inputs suit every kind of product."""
        b, zero = self.b, Int8Product.sums_type(None)
        quarters = [cgutils.alloca_once(b, zero.type) for _ in range(STEPS // 4)]
        for width in _cases(b, self.bits, self.widths):
            later, totals = register.strip_at(b, self.later), [zero] * len(quarters)
            for step, x in enumerate(self._levels(width, register)):
                # Each register asks for all of its strip's lines, which beats asking for a share.
                if (line := 2 * width * step // STEPS) != 2 * width * (step - 1) // STEPS:
                    emit_prefetch(b, later, line * LINE_BYTES)
                inputs = b.add(self.operands, I64(4 * step))
                totals[step // 4] = Int8Product().accumulate(b, totals[step // 4], inputs, x)
            for total, cell in zip(totals, quarters, strict=True):
                b.store(total, cell)
        target = register.at(b, [self.sums, I64(LINE_BYTES)])
        for product in _cases(b, self.kind, self.products):
            result = read(b, FLOATS, target)
            for step in range(0, STEPS, product.steps):
                own = map(b.load, quarters[step // 4 :][: product.steps // 4])
                inputs = b.add(self.operands, I64(4 * step))
                columns = b.add(register.at(b, self.wide), I64(step * LINE_BYTES))
                result = product.finish(b, functools.reduce(b.add, own), inputs, result, columns)
            write(b, result, target)

    def emit_rows(self, rows: Value) -> None:
        """Codes are widened once, into the first-level cache."""
        b = self.b
        for width in _cases(b, self.bits, self.widths):
            with _each_register(b) as register:
                for step, x in enumerate(self._levels(width, register)):
                    write(b, x, register.at(b, self.wide), step * LINE_BYTES)
        for product in _cases(b, self.kind, self.products):
            size = b.mul(self.bits, I64(2 * LINE_BYTES * product.steps // STEPS))
            with cgutils.for_range(b, I64(STEPS // product.steps)) as span:
                step = b.mul(span.index, I64(product.steps))
                inputs = b.add(self.operands, b.mul(step, I64(4)))
                here = [b.add(self.wide[0], b.mul(step, I64(LINE_BYTES))), self.wide[1]]
                later = [b.add(self.later[0], b.mul(span.index, size)), self.later[1]]
                emit_product(b, product, self.sums, inputs, rows, here, later, size)

    def _levels(self, bits: int, register: _Register) -> Iterator[Value]:
        for x in _emit_levels(self.b, bits, register.at(self.b, self.codes), self.table):
            yield viewed(self.b, x, I32)


def _multiplier(widths: Iterable[int], products: Mapping[int, NarrowProduct]) -> Primitive:
    count, pair = types.int64, types.UniTuple(types.int64, 2)

    @primitive(types.void, address, address, count, address, pair, pair, count, pair, count)
    def multiply(
        b: Builder,
        sums: Value,
        operands: Value,
        rows: Value,
        wide: Value,
        codes: Value,
        later: Value,
        bits: Value,
        levels: Value,
        kind: Value,
    ) -> None:
        """As those of `tiles`. `wide` has its scales already, `levels` is the table with 128 added
        to each, and `kind` picks one of `products`."""
        work = _Multiplication(
            b,
            {width: width for width in widths},
            products,
            sums,
            operands,
            [wide, I64(WIDE_STRIP_BYTES)],
            cgutils.unpack_tuple(b, codes),
            cgutils.unpack_tuple(b, later),
            bits,
            _table(b, levels),
            kind,
        )
        with b.if_else(b.icmp_unsigned("==", rows, I64(1))) as (one, many):
            with one, _each_register(b) as register:
                work.emit_one_row(register)
            with many:
                work.emit_rows(rows)

    return multiply


multiply_narrow = _multiplier((4, 5, 6), {0: NarrowProduct()})
# Its kind is the span, plus one with offsets.
multiply_spans = _multiplier(
    WIDTHS, {span + n: SpanProduct(span, bool(n)) for span in (16, 32) for n in range(2)}
)
