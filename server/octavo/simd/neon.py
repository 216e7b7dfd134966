"""Arm's NEON with SDOT, or with i8mm's USDOT, which takes the weights as they are stored."""

from llvmlite import ir

from octavo.simd.llvm import (
    F32,
    I8,
    I32,
    Builder,
    Value,
    call,
    filled,
    opaque,
    read,
    shuffle,
    viewed,
)
from octavo.simd.portable import FLOATS, WORDS, Portable
from octavo.simd.target import TARGET


class Neon(Portable):
    byte_offset = 128 if "i8mm" in TARGET.needs else 0

    def broadcast(self, b: Builder, base: Value, offset: int = 0) -> Value:
        """Products can take one lane of a register. Left to itself, LLVM would fill all four with
        LD1R, which takes a turn in the units that multiply."""
        word = b.insert_element(FLOATS(ir.Undefined), read(b, F32, base, offset), I32(0))
        return shuffle(b, viewed(b, opaque(b, word, "w"), I32), [0] * TARGET.lanes)

    def add_byte_products(self, b: Builder, sums: Value, columns: Value, row: Value) -> Value:
        columns, name = viewed(b, columns, I8), "usdot"
        if not self.byte_offset:
            columns, name = b.xor(columns, filled(columns, -128)), "sdot"
        name = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
        return call(b, name, WORDS, sums, columns, viewed(b, row, I8))

    def look_up_bytes(self, b: Builder, table: Value, indices: Value) -> Value:
        return call(b, "llvm.aarch64.neon.tbl1.v16i8", indices.type, table, indices)

    def pause(self, b: Builder) -> None:
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))  # YIELD does nothing on these cores
