"""Intel's AMX: eight tile registers of 16 lines, and an instruction that multiplies two of them.

A strip of an int8 panel is a tile as it stands, and so are 16 operands.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from octavo.simd.llvm import I8, I64, Builder, Value, call, primitive
from octavo.simd.target import TARGET

TILE_ROWS, _ROW_BYTES, _REGISTERS = 16, 64, 8
_OPERANDS, _WEIGHTS, _SUMS = 0, (1, 2, 3, 1), (4, 5, 6, 7)  # registers, for each strip
_CONFIGURATION = b"".join(
    field.ljust(size, b"\0")
    for field, size in (
        (b"\1", 16),  # the palette
        (_ROW_BYTES.to_bytes(2, "little") * _REGISTERS, 32),
        (bytes([TILE_ROWS] * _REGISTERS), 16),
    )
)


def _emit(b: Builder, instruction: str, *arguments: Value) -> None:
    call(b, f"llvm.x86.{instruction}", ir.VoidType(), *arguments)


def _move(b: Builder, instruction: str, register: int, place: Value, stride: int) -> None:
    _emit(b, instruction, I8(register), b.inttoptr(place, I8.as_pointer()), I64(stride))


@primitive(types.void)
def claim_tiles(b: Builder) -> None:
    """Each thread must, before it multiplies."""
    if TARGET.amx:
        stored = cgutils.alloca_once_value(b, cgutils.make_bytearray(_CONFIGURATION))
        _emit(b, "ldtilecfg", b.bitcast(stored, I8.as_pointer()))


@primitive(types.void)
def release_tiles(b: Builder) -> None:
    """Else the system saves their 8 KB whenever the thread sleeps."""
    if TARGET.amx:
        _emit(b, "tilerelease")


def start_products(b: Builder, operands: Value, stride: int, strips: Sequence[Value]) -> None:
    """16 rows of signed bytes by each strip's unsigned ones. Other work can go on meanwhile."""
    _move(b, "tileloadd64", _OPERANDS, operands, stride)
    for strip, weights, sums in zip(strips, _WEIGHTS, _SUMS, strict=True):
        _move(b, "tileloadd64", weights, strip, _ROW_BYTES)
        _emit(b, "tilezero", I8(sums))
        _emit(b, "tdpbsud", I8(sums), I8(_OPERANDS), I8(weights))


def store_products(b: Builder, target: Value) -> None:
    """As int32 [16, 64]."""
    for strip, sums in enumerate(_SUMS):
        _move(b, "tilestored64", sums, b.add(target, I64(strip * _ROW_BYTES)), 4 * _ROW_BYTES)
