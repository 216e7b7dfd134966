"""AVX2 and AVX-512, each with or without VNNI."""

from llvmlite import ir

from octavo.simd.llvm import I8, I16, Builder, Value, call, viewed
from octavo.simd.portable import SHORTS, WORDS, Portable
from octavo.simd.target import TARGET


class X86(Portable):
    def add_byte_products(self, b: Builder, sums: Value, columns: Value, row: Value) -> Value:
        if TARGET.byte_dot:
            return _fused_dot(b, "avx512.vpdpbusd", sums, columns, row)
        return b.add(sums, multiply_byte_pairs(b, columns, row))

    def multiply_short_pairs(self, b: Builder, x: Value, y: Value) -> Value:
        name = "avx512.pmaddw.d.512" if TARGET.lanes == 16 else "avx2.pmadd.wd"
        return call(b, f"llvm.x86.{name}", WORDS, viewed(b, x, I16), viewed(b, y, I16))

    def add_short_products(self, b: Builder, sums: Value, columns: Value, row: Value) -> Value:
        if TARGET.byte_dot:
            return _fused_dot(b, "avx512.vpdpwssd", sums, columns, row)
        return super().add_short_products(b, sums, columns, row)

    def look_up_bytes(self, b: Builder, table: Value, indices: Value) -> Value:
        name = "avx512.pshuf.b.512" if TARGET.lanes == 16 else "avx2.pshuf.b"
        return call(b, f"llvm.x86.{name}", indices.type, table, indices)

    def pause(self, b: Builder) -> None:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


def add_bfloat16_products(b: Builder, sums: Value, columns: Value, row: Value) -> Value:
    return _fused_dot(b, "avx512bf16.dpbf16ps", sums, columns, row)


def multiply_byte_pairs(b: Builder, unsigned: Value, signed: Value) -> Value:
    """PMADDUBSW: neighbouring byte products, summed into 16 bits with saturation."""
    name = "avx512.pmaddubs.w.512" if TARGET.lanes == 16 else "avx2.pmadd.ub.sw"
    return call(b, f"llvm.x86.{name}", SHORTS, viewed(b, unsigned, I8), viewed(b, signed, I8))


def _fused_dot(b: Builder, instruction: str, sums: Value, x: Value, y: Value) -> Value:
    return call(b, f"llvm.x86.{instruction}.{8 * TARGET.register_bytes}", sums.type, sums, x, y)
