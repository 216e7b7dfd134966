"""Addresses, scalars at addresses, prefetching, and what threads need to work together."""

import contextlib
import mmap
from typing import Any

import numpy as np
import numpy.typing as npt
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from octavo.simd.compiler import inline
from octavo.simd.instructions import INSTRUCTIONS
from octavo.simd.llvm import (
    F32,
    I8,
    I32,
    I64,
    Builder,
    Value,
    address,
    call,
    emit_prefetch,
    primitive,
    read,
    write,
)

LINE_BYTES = 64


def allocate(shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """Aligned zeros that take memory only once they are written."""
    count = int(np.prod(shape))
    pages = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(prefer_huge_pages(pages), dtype, count).reshape(shape)


def prefer_huge_pages(pages: mmap.mmap) -> mmap.mmap:
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


@intrinsic  # type: ignore[untyped-decorator]
def at(_: object, pointer: Any, index: Any) -> Any:
    """The address of `pointer[index]`."""

    def generate(context: Any, b: Builder, signature: Any, values: list[Value]) -> Value:
        return b.ptrtoint(b.gep(values[0], [values[1]]), I64)

    return address(pointer, types.int64), generate


@primitive(types.float32, address)
def load_float(b: Builder, source: Value) -> Value:
    return read(b, F32, source)


@primitive(types.void, address, types.float32)
def store_float(b: Builder, target: Value, number: Value) -> None:
    write(b, number, target)


@primitive(types.void, address, address)
def copy_byte(b: Builder, target: Value, source: Value) -> None:
    write(b, read(b, I8, source), target)


@primitive(types.void, address, address)
def copy_line(b: Builder, target: Value, source: Value) -> None:
    write(b, read(b, ir.VectorType(I8, LINE_BYTES), source), target)


@primitive(types.void, address, address)
def copy_word(b: Builder, target: Value, source: Value) -> None:
    write(b, read(b, I64, source), target)


@primitive(types.void, address)
def prefetch(b: Builder, line: Value) -> None:
    emit_prefetch(b, line)


@inline
def prefetch_all(start: int, size: int) -> None:
    for offset in range(0, size, LINE_BYTES):
        prefetch(start + offset)


@primitive(types.int64, address, types.int64)
def add_to(b: Builder, counter: Value, count: Value) -> Value:
    """Add atomically, publishing this thread's writes. Returns the count before."""
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), count, "acq_rel")


@primitive(types.int64, address)
def observe(b: Builder, counter: Value) -> Value:
    return b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "acquire", 8)


@primitive(types.void)
def spin(b: Builder) -> None:
    INSTRUCTIONS.pause(b)


@primitive(types.void)
def offer_core(b: Builder) -> None:
    call(b, "sched_yield", I32)


@primitive(types.void, types.int32)
def sleep(b: Builder, microseconds: Value) -> None:
    call(b, "usleep", I32, microseconds)


@primitive(types.void, types.int32, address)
def send_word(b: Builder, pipe: Value, source: Value) -> None:
    call(b, "write", I64, pipe, b.inttoptr(source, I8.as_pointer()), I64(8))


@primitive(types.int64, types.int32, address)
def receive_word(b: Builder, pipe: Value, target: Value) -> Value:
    return call(b, "read", I64, pipe, b.inttoptr(target, I8.as_pointer()), I64(8))
