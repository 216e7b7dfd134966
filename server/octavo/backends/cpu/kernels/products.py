"""The matrix product of `simd.tiles` in each format. It is most of a step's machine code, so it is
compiled once and called by address."""

from octavo.backends.cpu.kernels.coded import imported_product, narrow_product
from octavo.backends.cpu.kernels.layout import BFLOAT16, IMPORTED, INT8, INT16, NARROW, PAGE_INT8
from octavo.simd import tiles
from octavo.simd.compiler import Entry, entry, inline
from octavo.simd.linker import call_entry
from octavo.simd.llvm import Primitive
from octavo.simd.page_tiles import multiply_pages
from octavo.simd.tiles import Place


def _product(name: str, primitive: Primitive) -> Entry[..., None]:
    def product(
        sums: int,
        operands: int,
        rows: int,
        panel: int,
        stride: int,
        later: int,
        later_stride: int,
        size: int,
    ) -> None:
        primitive(sums, operands, rows, (panel, stride), (later, later_stride), size)

    product.__qualname__ = name
    return entry(product)


PRODUCTS: dict[int, Entry[..., None]] = {
    INT8: _product("int8", tiles.multiply_int8),
    PAGE_INT8: _product("page_int8", multiply_pages),
    INT16: _product("int16", tiles.multiply_int16),
    BFLOAT16: _product("bfloat16", tiles.multiply_bfloat16),
    NARROW: narrow_product,
    IMPORTED: imported_product,
}


@inline
def multiply(
    product: int, sums: int, operands: int, rows: int, panel: Place, later: Place, size: int
) -> None:
    """`product` is the address of one of PRODUCTS, but not of those for codes."""
    call_entry(product, sums, operands, rows, panel[0], panel[1], later[0], later[1], size)
