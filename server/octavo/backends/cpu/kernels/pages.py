"""Writing and reading the paged KV cache.

A page holds 16 tokens of one head: the keys, the values, then (in scaled formats) 16 key scales and
16 value scales. Each side is, for each group of the head, 16 cells. A cell is a line of 16 columns
by 4 inputs of the product that will read it: columns are tokens for keys and channels for values.
So an int8 cell is a line of a panel, and the others widen straight into two. bfloat16 cells are
two lines: low bytes, then high bytes.
"""

from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.layout import BFLOAT16, INT16, PAGE_INT8, Step
from octavo.backends.cpu.kernels.operands import ONE, TINY, at_least
from octavo.simd.compiler import inline, kernel
from octavo.simd.memory import LINE_BYTES, copy_byte, copy_line, prefetch, store_float
from octavo.simd.minifloats import (
    E4M3,
    E4M3_STEP,
    ODD_OFFSET,
    e4m3_error,
    store_bfloat16,
    store_e4m3,
    store_e5m2,
    widen_bfloat16,
    widen_e4m3,
    widen_e5m2,
)
from octavo.simd.structs import Address, Struct
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import LANES, absolute, hadamard, largest, load, store, store_int8, total

BLOCK_TOKENS = 16
# The first two carry a scale per token and head.
CACHE_E4M3, CACHE_INT8, CACHE_E5M2, CACHE_BFLOAT16 = range(4)
CACHE_FORMATS = {
    "fp8_e4m3": CACHE_E4M3,
    "int8": CACHE_INT8,
    "fp8_e5m2": CACHE_E5M2,
    "bf16": CACHE_BFLOAT16,
}
PRODUCT_FORMATS = INT16, PAGE_INT8, BFLOAT16, BFLOAT16  # that each is multiplied in
KEYS, VALUES = range(2)
CELLS = 16
WIDE_STRIP_BYTES = CELLS * 2 * ODD_OFFSET
WIDE_PANEL_BYTES = STRIPS * WIDE_STRIP_BYTES
_PLACE_IN_CELL = (0, 2, 1, 3)  # of four successive inputs: widening takes the even bytes first
_E4M3_LARGEST = E4M3.largest
# E4M3's error depends on where the largest values fall between powers of two. Trying several scales
# cuts the keys' error by a quarter; the values' error is too small to matter.
_KEY_STRETCHES = tuple(np.float32(2 ** (n / 6)) for n in range(6))


class Pages(Struct):
    """One layer's part of the cache: in each block of its cache group, a page for each head."""

    format: int
    heads: int
    groups: int  # of 64 values, in a head
    page_bytes: int
    blocks: Address  # from this layer's place in the first block on
    block_bytes: int
    cache_group: int


@inline
def block_table(pages: Pages, step: Step, row: int) -> Any:
    """Where the blocks of the row's sequence start in `step.block_ids`."""
    return pages.cache_group * step.table_length + step.table_starts[row]


@inline
def page_at(pages: Pages, block: int, head: int) -> Any:
    return pages.blocks + block * pages.block_bytes + head * pages.page_bytes


def page_bytes(cache_format: int, head_groups: int) -> int:
    lines = 2 * head_groups * CELLS * (2 if cache_format == CACHE_BFLOAT16 else 1)
    return (lines + (2 if cache_format <= CACHE_INT8 else 0)) * LINE_BYTES


@inline
def is_scaled(pages: Pages) -> Any:
    """Scaled formats hold rotated vectors, and are multiplied as integers."""
    return pages.format <= CACHE_INT8


@inline
def product_format(pages: Pages) -> int:
    return PRODUCT_FORMATS[pages.format]


@inline
def _scales(pages: Pages, page: int, side: int) -> Any:
    return page + pages.page_bytes - (2 - side) * LINE_BYTES


@kernel
def _choose_scale(cache_format: int, side: int, head: int, stride: int, groups: int) -> Any:
    peak = TINY
    for group in range(groups):
        peak = at_least(largest(absolute(load(head + group * stride))), peak)
    tightest = peak / np.float32(_E4M3_LARGEST if cache_format == CACHE_E4M3 else 127)
    best, least = tightest, np.float32(np.inf)
    if cache_format == CACHE_E4M3 and side == KEYS:
        for stretch in _KEY_STRETCHES:
            error = np.float32(0)
            for group in range(groups):
                miss = e4m3_error(load(head + group * stride) * (ONE / (tightest * stretch)))
                error += total(miss * miss) * stretch * stretch
            if error < least:
                best, least = tightest * stretch, error
    return best


@kernel
def write_head(
    pages: Pages, page: int, side: int, token: int, head: int, stride: int, codes: int
) -> None:
    """Store one token's key or value, whose groups lie `stride` bytes apart from `head` on.

    `codes` is room for one vector.
    """
    cache_format, groups, scale = pages.format, pages.groups, ONE
    if is_scaled(pages):
        for group in range(groups):
            store(head + group * stride, hadamard(load(head + group * stride)))
        scale = _choose_scale(cache_format, side, head, stride, groups)
        step = np.float32(E4M3_STEP if cache_format == CACHE_E4M3 else 1)
        store_float(_scales(pages, page, side) + 4 * token, scale * step)
    planes = 2 if cache_format == CACHE_BFLOAT16 else 1
    for group in range(groups):
        x = load(head + group * stride) * (ONE / scale)
        if cache_format == CACHE_E4M3:
            store_e4m3(codes, x)
        elif cache_format == CACHE_INT8:
            store_int8(codes, x + 128.0)
        elif cache_format == CACHE_E5M2:
            store_e5m2(codes, x)
        else:
            store_bfloat16(codes, x)
        cells = page + (side * groups + group) * CELLS * planes * LINE_BYTES
        for plane in range(planes):
            for channel in range(LANES):
                if side == KEYS:
                    cell, column, depth = channel >> 2, token, channel
                else:
                    cell, column, depth = (token & ~3) + (channel >> 4), channel & 15, token
                line = cells + (cell * planes + plane) * LINE_BYTES
                place = depth & 3 if cache_format == CACHE_INT8 else _PLACE_IN_CELL[depth & 3]
                copy_byte(line + 4 * column + place, codes + channel * planes + plane)


@kernel
def read_page(
    pages: Pages,
    page: int,
    side: int,
    panels: int,
    slot: int,
    scales: int,
    later: int,
) -> None:
    """Put one side of a page into its `slot` of four in `panels`, and prefetch the same
    quarter of page `later`."""
    cache_format, groups = pages.format, pages.groups
    cell_bytes = LINE_BYTES * (2 if cache_format == CACHE_BFLOAT16 else 1)
    stride = pages.page_bytes // (4 * CELLS * groups)
    later += slot * (pages.page_bytes // 4)
    for group in range(groups):
        for cell in range(CELLS):
            offset = ((side * groups + group) * CELLS + cell) * cell_bytes
            if side == KEYS:
                step, strip = cell, slot
            else:
                step, strip = slot * (BLOCK_TOKENS // 4) + (cell >> 2), cell & 3
            target = panels + group * WIDE_PANEL_BYTES + strip * WIDE_STRIP_BYTES
            target += step * (LINE_BYTES if cache_format == CACHE_INT8 else 2 * ODD_OFFSET)
            prefetch(later + (group * CELLS + cell) * stride)
            if cache_format == CACHE_E4M3:
                widen_e4m3(target, page + offset)
            elif cache_format == CACHE_INT8:
                copy_line(target, page + offset)
            elif cache_format == CACHE_E5M2:
                widen_e5m2(target, page + offset)
            else:
                widen_bfloat16(target, page + offset)
    if is_scaled(pages):
        copy_line(scales + slot * LINE_BYTES, _scales(pages, page, side))
