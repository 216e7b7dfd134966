"""The few operations on a register that differ between CPUs, in a form that suits any."""

from llvmlite import ir

from octavo.simd.llvm import F32, I16, I32, Builder, Value, filled, read, shuffle, spread, viewed
from octavo.simd.target import TARGET

WORDS, FLOATS = ir.VectorType(I32, TARGET.lanes), ir.VectorType(F32, TARGET.lanes)
SHORTS = ir.VectorType(I16, 2 * TARGET.lanes)


class Portable:
    """`columns` and `row` are words, each of several successive inputs."""

    byte_offset = 128  # that a stored weight still has when it is multiplied

    def broadcast(self, b: Builder, base: Value, offset: int = 0) -> Value:
        return viewed(b, spread(b, read(b, F32, base, offset), TARGET.lanes), I32)

    def add_byte_products(self, b: Builder, sums: Value, columns: Value, row: Value) -> Value:
        """Unsigned by signed. With `byte_dot`, sums are words of four products; else of two."""
        row, columns, byte = viewed(b, row, I16), viewed(b, columns, I16), filled(sums, 8)
        even = b.mul(b.ashr(b.shl(row, byte), byte), b.and_(columns, filled(sums, 255)))
        return b.add(sums, b.add(even, b.mul(b.ashr(row, byte), b.lshr(columns, byte))))

    def multiply_short_pairs(self, b: Builder, x: Value, y: Value) -> Value:
        """Neighbouring 16-bit products, summed into 32 bits."""
        wide = ir.VectorType(I32, SHORTS.count)
        products = b.mul(*(b.sext(viewed(b, factor, I16), wide) for factor in (x, y)))
        return b.add(*(shuffle(b, products, range(n, wide.count, 2)) for n in range(2)))

    def add_short_products(self, b: Builder, sums: Value, columns: Value, row: Value) -> Value:
        return b.add(sums, self.multiply_short_pairs(b, columns, row))

    def look_up_bytes(self, b: Builder, table: Value, indices: Value) -> Value:
        """For indices under 16. The table repeats to fill a register."""
        result = indices.type(None)
        for lane in map(I32, range(indices.type.count)):
            entry = b.extract_element(table, b.extract_element(indices, lane))
            result = b.insert_element(result, entry, lane)
        return result

    def pause(self, b: Builder) -> None:
        """In a loop that waits for another thread."""
