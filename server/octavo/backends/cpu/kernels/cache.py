"""Writing and reading the paged KV cache.

A page holds 16 tokens of one head: the keys, the values, then (in scaled formats) 16 key scales and
16 value scales. Each side is, for each group of the head, 16 cells. A cell is a line of 16 columns
by 4 inputs of the product that will read it: columns are tokens for keys and channels for values.
So a cell widens straight into a panel. bfloat16 cells are two lines: low bytes, then high bytes.
"""

from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.layout import (
    BFLOAT16,
    BLOCK_TOKENS,
    CACHE_BFLOAT16,
    CACHE_E4M3,
    CACHE_E5M2,
    CACHE_INT8,
    INT16,
    Record,
)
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
    widen_int8,
)
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import LANES, absolute, hadamard, largest, load, store, store_int8, total

KEYS, VALUES = range(2)
CELLS = 16
WIDE_STRIP_BYTES = CELLS * 2 * ODD_OFFSET
WIDE_PANEL_BYTES = STRIPS * WIDE_STRIP_BYTES
_PLACE_IN_CELL = (0, 2, 1, 3)  # of four successive inputs: widening takes the even bytes first
_E4M3_LARGEST = E4M3.largest
# E4M3's error depends on where the largest values fall between powers of two. Trying several scales
# cuts the keys' error by a quarter; the values' error is too small to matter.
_KEY_STRETCHES = tuple(np.float32(2 ** (n / 6)) for n in range(6))


def page_bytes(cache_format: int, head_groups: int) -> int:
    lines = 2 * head_groups * CELLS * (2 if cache_format == CACHE_BFLOAT16 else 1)
    return (lines + (2 if cache_format <= CACHE_INT8 else 0)) * LINE_BYTES


@inline
def is_scaled(layer: Record) -> Any:
    """Scaled formats hold rotated vectors, and are multiplied as integers."""
    return layer.cache_format <= CACHE_INT8


@inline
def product_format(layer: Record) -> int:
    return INT16 if is_scaled(layer) else BFLOAT16


@inline
def _scales(layer: Record, page: int, side: int) -> Any:
    return page + layer.page_bytes - (2 - side) * LINE_BYTES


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
    layer: Record, page: int, side: int, token: int, head: int, stride: int, groups: int, codes: int
) -> None:
    """Store one token's key or value, whose groups lie `stride` bytes apart from `head` on."""
    cache_format, scale = layer.cache_format, ONE
    if is_scaled(layer):
        for group in range(groups):
            store(head + group * stride, hadamard(load(head + group * stride)))
        scale = _choose_scale(cache_format, side, head, stride, groups)
        step = np.float32(E4M3_STEP if cache_format == CACHE_E4M3 else 1)
        store_float(_scales(layer, page, side) + 4 * token, scale * step)
    planes = 2 if cache_format == CACHE_BFLOAT16 else 1
    for group in range(groups):
        x = load(head + group * stride) * (ONE / scale)
        if cache_format == CACHE_E4M3:
            store_e4m3(codes, x)
        elif cache_format == CACHE_INT8:
            store_int8(codes, x)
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
                target = line + 4 * column + _PLACE_IN_CELL[depth & 3]
                copy_byte(target, codes + channel * planes + plane)


@kernel
def read_page(
    layer: Record,
    page: int,
    side: int,
    groups: int,
    panels: int,
    slot: int,
    scales: int,
    later: int,
) -> None:
    """Widen one side of a page into its `slot` of four in `panels`, and prefetch the same
    quarter of page `later`."""
    cache_format = layer.cache_format
    cell_bytes = LINE_BYTES * (2 if cache_format == CACHE_BFLOAT16 else 1)
    stride = layer.page_bytes // (4 * CELLS * groups)
    later += slot * (layer.page_bytes // 4)
    for group in range(groups):
        for cell in range(CELLS):
            offset = ((side * groups + group) * CELLS + cell) * cell_bytes
            if side == KEYS:
                step, strip = cell, slot
            else:
                step, strip = slot * (BLOCK_TOKENS // 4) + (cell >> 2), cell & 3
            target = panels + group * WIDE_PANEL_BYTES + strip * WIDE_STRIP_BYTES
            target += step * 2 * ODD_OFFSET
            prefetch(later + (group * CELLS + cell) * stride)
            if cache_format == CACHE_E4M3:
                widen_e4m3(target, page + offset)
            elif cache_format == CACHE_INT8:
                widen_int8(target, page + offset)
            elif cache_format == CACHE_E5M2:
                widen_e5m2(target, page + offset)
            else:
                widen_bfloat16(target, page + offset)
    if is_scaled(layer):
        copy_line(scales + slot * LINE_BYTES, _scales(layer, page, side))
