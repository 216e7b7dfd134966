"""A vector of 64 floats as a numba value. LLVM splits it into the registers that the CPU has.

Nothing here is reassociated, so a result never depends on what else is being computed.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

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
    call,
    filled,
    multiply_add,
    primitive,
    read,
    shuffle,
    spread,
    viewed,
    write,
)

LANES = 64
VECTOR_BYTES = 4 * LANES
LOG2_E = math.log2(math.e)
LOWEST = np.finfo(np.float32).min
FLOATS = ir.VectorType(F32, LANES)

Vector = Any  # for annotations: numba's types mean nothing to a type checker


class VectorType(types.Type):  # type: ignore[misc]
    pass


vector = VectorType("float32x64")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define_operator(function: Callable[..., object], instruction: str) -> None:
    """Vector with vector, or with a number on either side."""
    type_callable(function)(lambda _: lambda x, y: vector if vector in (x, y) else None)

    def lower(context: Any, b: Builder, signature: Any, values: list[Value]) -> Value:
        operands = [
            x if kind == vector else spread(b, context.cast(b, x, kind, types.float32), LANES)
            for x, kind in zip(values, signature.args, strict=True)
        ]
        return getattr(b, instruction)(*operands)

    for kinds in (vector, vector), (vector, types.Number), (types.Number, vector):
        lower_builtin(function, *kinds)(lower)


for _function, _instruction in {
    operator.add: "fadd",
    operator.iadd: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.imul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _define_operator(_function, _instruction)


@primitive(vector, address)
def load(b: Builder, source: Value) -> Value:
    return read(b, FLOATS, source)


@primitive(types.void, address, vector)
def store(b: Builder, target: Value, x: Value) -> None:
    write(b, x, target)


@primitive(vector, types.float32)
def splat(b: Builder, number: Value) -> Value:
    return spread(b, number, LANES)


def emit_maximum(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def emit_minimum(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def emit_absolute(b: Builder, x: Value) -> Value:
    bits = viewed(b, x, I32)
    return viewed(b, b.and_(bits, filled(bits, 0x7FFFFFFF)), F32)


maximum = primitive(vector, vector, vector)(emit_maximum)  # with a NaN, these give the second
minimum = primitive(vector, vector, vector)(emit_minimum)
add_product = primitive(vector, vector, vector, vector)(multiply_add)  # x * y + z
absolute = primitive(vector, vector)(emit_absolute)


@primitive(vector, vector, types.int64, types.int64, types.float32)
def keep_lanes(b: Builder, x: Value, first: Value, end: Value, filler: Value) -> Value:
    """Lanes `first` to `end` of `x`, and `filler` in the others."""
    lanes = ir.VectorType(I32, LANES)(list(range(LANES)))
    low, high = (spread(b, b.trunc(bound, I32), LANES) for bound in (first, end))
    inside = b.and_(b.icmp_signed(">=", lanes, low), b.icmp_signed("<", lanes, high))
    return b.select(inside, x, spread(b, filler, LANES))


@primitive(vector, vector, types.float32, types.float32)
def keep_from(b: Builder, x: Value, floor: Value, filler: Value) -> Value:
    """The lanes of `x` that reach `floor`, and `filler` in the others."""
    return b.select(b.fcmp_ordered(">=", x, spread(b, floor, LANES)), x, spread(b, filler, LANES))


def fold_across(
    b: Builder, x: Value, combine: Callable[[Value, Value], Value], *distances: int
) -> Value:
    """For each distance in turn, combines the lanes that lie so far apart: half as many remain."""
    for distance in distances:
        firsts = [lane for lane in range(x.type.count) if not lane & distance]
        x = combine(shuffle(b, x, firsts), shuffle(b, x, [lane + distance for lane in firsts]))
    return x


def fold(b: Builder, x: Value, combine: Callable[[Value, Value], Value], lanes: int) -> Value:
    """Combines one half with the other, until so many lanes remain."""
    while x.type.count > lanes:
        x = fold_across(b, x, combine, x.type.count // 2)
    return x


@primitive(types.float32, vector)
def total(b: Builder, x: Value) -> Value:
    return b.extract_element(fold(b, x, b.fadd, 1), I32(0))


def _emit_largest(b: Builder, x: Value) -> Value:
    return b.extract_element(fold(b, x, partial(emit_maximum, b), 1), I32(0))


@primitive(types.float32, vector)
def largest(b: Builder, x: Value) -> Value:
    return _emit_largest(b, x)


@primitive(types.boolean, vector, types.float32)
def exceeds(b: Builder, x: Value, limit: Value) -> Value:
    """`largest(x) > limit`, but sooner."""
    eight = fold(b, x, partial(emit_maximum, b), 8)
    return b.icmp_unsigned(
        "!=", b.bitcast(b.fcmp_ordered(">", eight, spread(b, limit, 8)), I8), I8(0)
    )


@primitive(types.int64, vector, types.float32)
def first_lane_with(b: Builder, x: Value, number: Value) -> Value:
    """64 if none has it."""
    lanes = b.bitcast(b.fcmp_ordered("==", x, spread(b, number, LANES)), I64)
    return b.cttz(lanes, ir.IntType(1)(0))


@primitive(types.float32, vector)
def largest_pair(b: Builder, x: Value) -> Value:
    # AVX2 adds neighbours best in this order, and only the largest sum matters.
    order = [n + k for n in range(0, 32, 8) for k in (0, 1, 4, 5, 2, 3, 6, 7)]
    return _emit_largest(b, shuffle(b, fold_across(b, x, b.fadd, 1), order))


def _largest_sum(*distances: int) -> Primitive:
    @primitive(types.float32, vector)
    def largest_sum(b: Builder, x: Value) -> Value:
        return _emit_largest(b, fold_across(b, x, b.fadd, *distances))

    return largest_sum


# One half is lanes 0, 1, 4, 5, ... and the other 2, 3, 6, 7, ...: of all 64, or of each 16.
largest_half, largest_half_of_16 = _largest_sum(32, 16, 8, 4, 1), _largest_sum(8, 4, 1)


def _swapper(distance: int) -> Primitive:
    @primitive(vector, vector)
    def swap(b: Builder, x: Value) -> Value:
        return shuffle(b, x, [lane ^ distance for lane in range(LANES)])

    return swap


swap_neighbours, swap_twos, swap_fours, swap_eights, swap_sixteens = map(_swapper, (1, 2, 4, 8, 16))


@primitive(vector, address, vector, types.float32)
def look_up(b: Builder, table: Value, places: Value, length: Value) -> Value:
    """Entries of a float32 table. Places are rounded down, and those outside it take an end."""
    last = spread(b, b.fsub(length, F32(1)), LANES)
    inside = emit_minimum(b, emit_maximum(b, places, FLOATS(None)), last)
    indices, result = b.fptosi(inside, ir.VectorType(I32, LANES)), FLOATS(None)
    for lane in map(I32, range(LANES)):
        offset = b.mul(b.zext(b.extract_element(indices, lane), I64), I64(4))
        result = b.insert_element(result, read(b, F32, b.add(table, offset)), lane)
    return result


@primitive(vector, vector)
def hadamard(b: Builder, x: Value) -> Value:
    """An orthonormal rotation, its own inverse, that spreads an outlier over every lane."""
    for distance in (1, 2, 4, 8, 16, 32):
        signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = multiply_add(b, x, signs, shuffle(b, x, [lane ^ distance for lane in range(LANES)]))
    return b.fmul(x, filled(x, LANES**-0.5))


# Adding this leaves a small float's nearest integer in the low bits of the sum.
_ROUNDER = FLOATS([1.5 * 2**23] * LANES)
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 4, [-0.5, 0.5]).convert(
    kind=np.polynomial.Polynomial
)


@primitive(vector, vector)
def exp2(b: Builder, x: Value) -> Value:
    """Within 4e-6. Exactly zero below -60, which masks lanes and keeps slow subnormals away."""
    capped = emit_minimum(b, filled(x, 126.0), x)
    rounded = b.fadd(capped, _ROUNDER)
    fraction = b.fsub(capped, b.fsub(rounded, _ROUNDER))
    value, *rest = (filled(x, float(coefficient)) for coefficient in _EXP2.coef[::-1])
    for coefficient in rest:
        value = multiply_add(b, value, fraction, coefficient)
    whole = viewed(b, rounded, I32)
    power = b.add(viewed(b, value, I32), b.shl(whole, filled(whole, 23)))
    return b.select(b.fcmp_ordered("<", x, filled(x, -60.0)), FLOATS(None), viewed(b, power, F32))


@primitive(vector, vector)
def nearest_integer(b: Builder, x: Value) -> Value:
    return b.fsub(b.fadd(x, _ROUNDER), _ROUNDER)


def emit_rounded_bits(b: Builder, x: Value) -> Value:
    """Words that hold the nearest integers plus a multiple of 2**22."""
    return viewed(b, b.fadd(x, _ROUNDER), I32)


def narrowed(b: Builder, words: Value, element: ir.Type) -> Value:
    return b.trunc(words, ir.VectorType(element, words.type.count))


def _integer_store(element: ir.Type) -> Callable[..., None]:
    @primitive(types.void, address, vector)
    def store_rounded(b: Builder, target: Value, x: Value) -> None:
        write(b, narrowed(b, emit_rounded_bits(b, x), element), target)

    return store_rounded


store_int8, store_int16 = _integer_store(I8), _integer_store(I16)


@primitive(types.float32, types.float32)
def next_above(b: Builder, number: Value) -> Value:
    """The C library's: numba's own version is not there to link to when machine code is loaded."""
    return call(b, "nextafterf", F32, number, F32(math.inf))
