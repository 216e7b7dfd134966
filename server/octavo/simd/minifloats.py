"""Narrow number formats: rounding floats into them, and widening them for the tiles."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir
from numba import types

from octavo.simd.instructions import INSTRUCTIONS
from octavo.simd.llvm import (
    F32,
    I8,
    I16,
    I32,
    Builder,
    Primitive,
    Value,
    address,
    filled,
    primitive,
    read,
    viewed,
    write,
)
from octavo.simd.portable import SHORTS
from octavo.simd.target import TARGET
from octavo.simd.vector import LANES, emit_absolute, emit_minimum, vector
from octavo.simd.x86 import multiply_byte_pairs


@dataclass(frozen=True)
class Minifloat:
    """Magnitudes past `largest` saturate; those under `smallest` round to it or to zero."""

    bits: int
    mantissa_bits: int
    smallest: float
    largest: float

    def emit_magnitude(self, b: Builder, x: Value) -> Value:
        """The float32 bits of the nearest magnitude, ties to even."""
        dropped = 23 - self.mantissa_bits
        size = emit_minimum(b, emit_absolute(b, x), filled(x, self.largest))
        is_zero = b.fcmp_ordered("<", size, filled(x, self.smallest / 2))
        is_small = b.fcmp_ordered("<", size, filled(x, self.smallest))
        bits = viewed(b, b.select(is_small, filled(x, self.smallest), size), I32)
        odd = b.and_(b.lshr(bits, filled(bits, dropped)), filled(bits, 1))
        nudged = b.add(b.add(bits, odd), filled(bits, (1 << dropped - 1) - 1))
        return b.select(is_zero, bits.type(None), b.and_(nudged, filled(bits, -1 << dropped)))

    def emit_codes(self, b: Builder, x: Value) -> Value:
        magnitude, raw = self.emit_magnitude(b, x), viewed(b, x, I32)
        bias = (1 << self.bits - self.mantissa_bits - 2) - 1
        shifted = b.lshr(magnitude, filled(raw, 23 - self.mantissa_bits))
        rebiased = b.sub(shifted, filled(raw, 127 - bias << self.mantissa_bits))
        sign = b.shl(b.lshr(raw, filled(raw, 31)), filled(raw, self.bits - 1))
        zero = raw.type(None)
        codes = b.select(b.icmp_unsigned("==", magnitude, zero), zero, b.or_(rebiased, sign))
        return b.trunc(codes, ir.VectorType(ir.IntType(self.bits), LANES))

    def storer(self) -> Primitive:
        @primitive(types.void, address, vector)
        def store_codes(b: Builder, target: Value, x: Value) -> None:
            write(b, self.emit_codes(b, x), target)

        return store_codes


# Scaled E4M3 uses its top eight binades only, which makes every value a small whole number of
# quarters. The rest of its range would lower the error by less than a thousandth.
E4M3 = Minifloat(8, 3, smallest=2.0, largest=448.0)
E4M3_STEP = 0.25
E5M2 = Minifloat(8, 2, smallest=2.0**-14, largest=57344.0)
BFLOAT16 = Minifloat(16, 7, smallest=2.0**-125, largest=(2 - 2.0**-7) * 2.0**127)

store_e4m3, store_e5m2, store_bfloat16 = E4M3.storer(), E5M2.storer(), BFLOAT16.storer()


@primitive(types.void, address, vector)
def store_bfloat16_operand(b: Builder, target: Value, x: Value) -> None:
    """Unlike the cache's store, this keeps a NaN, which must reach the logits to be noticed."""
    bits = viewed(b, x, I32)
    rounded = b.lshr(b.add(bits, filled(bits, 0x8000)), filled(bits, 16))
    write(b, b.trunc(rounded, ir.VectorType(I16, LANES)), target)


@primitive(vector, vector)
def e4m3_error(b: Builder, x: Value) -> Value:
    return b.fsub(viewed(b, E4M3.emit_magnitude(b, x), F32), emit_absolute(b, x))


# Widening reads a line of 64 bytes, and writes its even bytes as 32 16-bit values at `target`
# and its odd bytes at `target + ODD_OFFSET`: two successive steps of a panel's strip.
ODD_OFFSET = 64


def _widener(split: Callable[..., tuple[Value, Value]], planes: int = 1) -> Primitive:
    @primitive(types.void, address, address)
    def widen(b: Builder, target: Value, source: Value) -> None:
        for offset in range(0, 64, TARGET.register_bytes):
            lines = [read(b, SHORTS, source, 64 * plane + offset) for plane in range(planes)]
            even, odd = split(b, *lines)
            write(b, even, target, offset)
            write(b, odd, target, offset + ODD_OFFSET)

    return widen


def _split_int8(b: Builder, x: Value) -> tuple[Value, Value]:
    return b.ashr(b.shl(x, filled(x, 8)), filled(x, 8)), b.ashr(x, filled(x, 8))


def _split_e4m3(b: Builder, x: Value) -> tuple[Value, Value]:
    """To integers, in steps of E4M3_STEP."""
    if TARGET.family != "x86":
        even, odd = (_e4m3_by_shifting(b, codes) for codes in _split_int8(b, x))
        return even, odd

    # A value is the product of two table entries, one for each half of its byte.
    def look_up(table: list[int], nibbles: Value) -> Value:
        index = viewed(b, b.and_(nibbles, filled(x, 0x0F0F)), I8)
        entries = index.type(table * (TARGET.register_bytes // 16))
        return INSTRUCTIONS.look_up_bytes(b, entries, index)

    low = viewed(b, look_up([8 + n % 8 << n // 8 for n in range(16)], x), I16)
    powers = [0, 0, 0, 0, 1, 4, 16, 64]
    high = look_up(powers + [-power for power in powers], b.lshr(x, filled(x, 4)))
    even, odd = (
        multiply_byte_pairs(b, b.and_(low, filled(x, mask)), high) for mask in (0x00FF, 0xFF00)
    )
    return even, odd


def _e4m3_by_shifting(b: Builder, codes: Value) -> Value:
    zero, seven = codes.type(None), filled(codes, 7)
    mantissa = b.or_(b.and_(codes, seven), filled(codes, 8))
    size = b.shl(mantissa, b.and_(b.lshr(codes, filled(codes, 3)), seven))
    signed = b.select(b.icmp_signed("<", codes, zero), b.sub(zero, size), size)
    return b.select(b.icmp_signed("==", codes, zero), zero, signed)


def _split_e5m2(b: Builder, x: Value) -> tuple[Value, Value]:
    """To bfloat16."""

    def convert(codes: Value) -> Value:
        fields = b.and_(b.shl(codes, filled(x, 5)), filled(x, 0x8FE0))
        rebiased = b.add(fields, filled(x, 127 - 15 << 7))
        return b.select(b.icmp_signed("==", codes, x.type(None)), codes, rebiased)

    even, odd = map(convert, _split_int8(b, x))
    return even, odd


def _split_bfloat16(b: Builder, low: Value, high: Value) -> tuple[Value, Value]:
    """From a line of low bytes and a line of high bytes, so that all formats share one layout."""
    even = b.or_(b.shl(high, filled(low, 8)), b.and_(low, filled(low, 0x00FF)))
    odd = b.or_(b.and_(high, filled(low, 0xFF00)), b.lshr(low, filled(low, 8)))
    return even, odd


widen_e4m3, widen_e5m2 = map(_widener, (_split_e4m3, _split_e5m2))
widen_bfloat16 = _widener(_split_bfloat16, planes=2)
