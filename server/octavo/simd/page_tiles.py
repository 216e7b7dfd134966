"""The int8 product for the KV cache, whose bytes, unlike weights, keep to no limit on their norm.

So the operands alone must keep 16-bit sums from overflowing: the sizes of the inputs in each half
(see `largest_half`) of 16 add up to at most 255.
"""

from octavo.simd.instructions import INSTRUCTIONS
from octavo.simd.llvm import (
    I16,
    I64,
    Builder,
    Value,
    filled,
    viewed,
)
from octavo.simd.portable import FLOATS, WORDS
from octavo.simd.target import TARGET
from octavo.simd.tiles import Int8Product, add_scaled, multiplier, operand_storer

SIZE_LIMIT = 251  # before rounding


class _CarryingProduct(Int8Product):
    """Carries 16-bit sums into 32 bits after each 16 inputs, which have their own correction."""

    operand_bytes, run_steps, sums_type = 96, 4, WORDS
    shared_distances = 8, 4, 1

    def open_run(self, b: Builder, sums: Value, operand: Value, run: Value) -> Value:
        place = b.add(operand, b.mul(run, I64(4)))
        return viewed(b, INSTRUCTIONS.broadcast(b, place, self.correction_offset), I16)

    def close_run(self, b: Builder, sums: Value, accumulated: Value) -> Value:
        return INSTRUCTIONS.add_short_products(b, sums, accumulated, filled(accumulated, 1))

    def finish(
        self, b: Builder, sums: Value, operand: Value, before: Value, columns: Value = None
    ) -> Value:
        scale = INSTRUCTIONS.broadcast(b, operand, self.scale_offset)
        return add_scaled(b, b.sitofp(sums, FLOATS), scale, before)


PageProduct = Int8Product if TARGET.byte_dot else _CarryingProduct
multiply_pages, store_page_operand = multiplier(PageProduct()), operand_storer(PageProduct())
