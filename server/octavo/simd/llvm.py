"""Helpers for writing the layer's primitives in LLVM IR."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()

type Builder = ir.IRBuilder
type Value = ir.Value
Primitive = Callable[..., Any]

# Addresses are plain integers in kernels, so that ordinary arithmetic works on them.
address = types.int64


def primitive(result: types.Type, *parameters: types.Type) -> Callable[[Primitive], Primitive]:
    """Make `emit(builder, *values)` callable from kernels, without its builder."""

    def decorate(emit: Primitive) -> Primitive:
        @functools.wraps(emit)
        def define(*_: object) -> tuple[object, Primitive]:
            def generate(context: Any, b: Builder, _: object, values: list[Value]) -> Value:
                _allow_zero_base(b.function)
                value = emit(b, *values)
                return context.get_dummy_value() if result == types.void else value

            return result(*parameters), generate

        defined: Primitive = intrinsic(define)
        return defined

    return decorate


def _allow_zero_base(function: ir.Function) -> None:
    """LLVM may take any term of an integer address for its base pointer. If inlining then makes
    that term zero, it would delete the access, as one through null."""
    set.add(function.attributes, "null_pointer_is_valid")  # llvmlite's own `add` does not know it


def call(b: Builder, name: str, result: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def read(b: Builder, kind: ir.Type, base: Value, offset: int = 0) -> Value:
    return b.load(_pointer(b, kind, base, offset), align=1)


def write(b: Builder, value: Value, base: Value, offset: int = 0) -> None:
    b.store(value, _pointer(b, value.type, base, offset), align=1)


def _pointer(b: Builder, kind: ir.Type, base: Value, offset: int) -> Value:
    return b.bitcast(b.gep(b.inttoptr(base, I8.as_pointer()), [I64(offset)]), kind.as_pointer())


def spread(b: Builder, value: Value, lanes: int) -> Value:
    single = b.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return shuffle(b, single, [0] * lanes)


def shuffle(b: Builder, x: Value, lanes: Iterable[int]) -> Value:
    order = list(lanes)
    return b.shuffle_vector(x, x, ir.VectorType(I32, len(order))(order))


def filled(like: Value, number: float) -> Value:
    return like.type([number] * like.type.count)


def viewed(b: Builder, x: Value, element: ir.Type) -> Value:
    """The same bits as lanes of another type."""
    size = _bits(x.type.element) * x.type.count
    return b.bitcast(x, ir.VectorType(element, size // _bits(element)))


def _bits(element: ir.Type) -> int:
    return 32 if element == F32 else int(element.width)


def multiply_add(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, z)


def opaque(b: Builder, x: Value, register: str = "r") -> Value:
    """The same value, through empty assembly, so that LLVM cannot tell where it came from."""
    empty = ir.InlineAsm(ir.FunctionType(x.type, [x.type]), "", f"={register},0")
    return b.call(empty, [x], attrs=("readnone", "nounwind"))  # so that equal ones merge


def stack_room(b: Builder, size: int) -> Value:
    """Its address. If LLVM can see where that points, compiling takes seven times as long."""
    room = cgutils.alloca_once(b, ir.ArrayType(I8, size))
    room.align = 64
    return opaque(b, b.ptrtoint(room, I64))


def emit_prefetch(b: Builder, base: Value, offset: int = 0) -> None:
    reading, into_second_level, data = I32(0), I32(2), I32(1)
    line = _pointer(b, I8, base, offset)
    call(b, "llvm.prefetch.p0", ir.VoidType(), line, reading, into_second_level, data)
