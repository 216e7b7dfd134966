"""Attention over the paged cache: one kernel for every format, for prefill and decoding alike.

The softmax runs online over spans of 64 tokens, aligned to the start of the sequence. So a row's
result is the same whichever rows share its task.
"""

from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.activations import soft_cap
from octavo.backends.cpu.kernels.cache import (
    KEYS,
    VALUES,
    WIDE_STRIP_BYTES,
    is_scaled,
    product_format,
    read_page,
)
from octavo.backends.cpu.kernels.layout import (
    BLOCK_TOKENS,
    MATRICES_PER_LAYER,
    OUTPUT,
    Decoder,
    Record,
    Scratch,
    Step,
)
from octavo.backends.cpu.kernels.operands import (
    ONE,
    OPERAND_BYTES,
    multiply,
    write_input,
    write_operand,
)
from octavo.simd.compiler import inline, kernel
from octavo.simd.memory import at
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import (
    LANES,
    LOG2_E,
    exp2,
    hadamard,
    keep_lanes,
    largest,
    load,
    splat,
    store,
    total,
)

SPAN_BLOCKS = LANES // BLOCK_TOKENS
BAND_ROWS = 12  # rows whose scores stay in the first-level cache beside the span's panels
_HIDDEN = np.float32(-1e30)


@kernel
def attend(decoder: Decoder, step: Step, scratch: Scratch, index: int, task: int) -> None:
    """One run of tokens against one KV head of layer `index`, into the output matrix's input."""
    shape, layer = decoder.shape[0], decoder.layers[index]
    groups, per_kv, step_rows = shape.head_groups, shape.queries_per_kv, len(step.positions)
    run, head = task // shape.kv_heads, task % shape.kv_heads
    first, rows = step.attention_runs[run, 0], step.attention_runs[run, 1] * per_kv
    position = int(step.positions[first])
    last_block = (position + step.attention_runs[run, 1] - 1) // BLOCK_TOKENS
    table, head_offset = step.table_starts[first], layer.cache_offset + head * layer.page_bytes
    number_format = product_format(layer)
    size = OPERAND_BYTES[number_format]

    for row in range(rows):
        scratch.peaks[row] = _HIDDEN
        store(at(scratch.totals, row), splat(0))
        for group in range(groups):
            store(at(scratch.sums, group, row), splat(0))

    def page(block: int) -> Any:
        # Past the end, any page will do: its tokens get a weight of zero.
        return at(decoder.cache, step.block_ids[table + min(block, last_block)]) + head_offset

    # Each of a span's four parts (reading keys, reading values, and the two products) prefetches
    # one page: of the next span, or at the end of the next head's first, the likely next task.
    part = layer.page_bytes // (groups * STRIPS)
    first_block = max(0, position + 1 - layer.window) // LANES * SPAN_BLOCKS
    for here in range(first_block, last_block + 1, SPAN_BLOCKS):
        is_last, start = here + SPAN_BLOCKS > last_block, here * BLOCK_TOKENS
        ahead, shift = (first_block, layer.page_bytes) if is_last else (here + SPAN_BLOCKS, 0)
        # Stale integers are harmless at a weight of zero, but stale floats may be NaN.
        slots = last_block + 1 - here if is_last and is_scaled(layer) else SPAN_BLOCKS
        for side, panels in ((KEYS, at(scratch.keys, 0)), (VALUES, at(scratch.values, 0))):
            scales, later = at(scratch.cache_scales, side), page(ahead + side) + shift
            for slot in range(slots):
                read_page(layer, page(here + slot), side, groups, panels, slot, scales, later)
        for band in range(max(0, start - position) * per_kv, rows, BAND_ROWS):
            count = min(BAND_ROWS, rows - band)
            for group in range(groups):
                query = ((head * groups + group) * step_rows + first) * per_kv + band
                queries = at(step.queries, query * size)
                keys = at(scratch.keys, group), WIDE_STRIP_BYTES
                later = page(ahead + 2) + shift + group * STRIPS * part, part
                multiply(number_format, at(scratch.scores, 0), queries, count, keys, later, part)
            _weigh(shape, layer, scratch, band, count, position + 1 - start)
            for group in range(groups):
                sums = at(scratch.sums, group, band)
                values = at(scratch.values, group), WIDE_STRIP_BYTES
                later = page(ahead + 3) + shift + group * STRIPS * part, part
                multiply(number_format, sums, at(scratch.weights, 0), count, values, later, part)

    matrix = decoder.matrices[index * MATRICES_PER_LAYER + OUTPUT]
    operands = at(step.operands, OUTPUT)
    for row in range(rows):
        share = ONE / total(load(at(scratch.totals, row)))
        for group in range(groups):
            x = load(at(scratch.sums, group, row)) * share
            x = hadamard(x) if is_scaled(layer) else x
            column = (head * per_kv + row % per_kv) * groups + group
            write_input(matrix, operands, column, first + row // per_kv, step_rows, x)


@inline
def _weigh(
    shape: Record, layer: Record, scratch: Scratch, band: int, count: int, first_seen: int
) -> None:
    """Turn a band's scores into weights, and clear them. Row 0 sees `first_seen` of the span."""
    number_format = product_format(layer)
    for n in range(count):
        row, scores = band + n, load(at(scratch.scores, n))
        end = first_seen + row // shape.queries_per_kv
        if is_scaled(layer):
            scores *= load(at(scratch.cache_scales, KEYS))
        if shape.score_cap:
            scores = soft_cap(scores, shape.score_cap * LOG2_E)
        if end < LANES or end > layer.window:
            scores = keep_lanes(scores, end - layer.window, end, -np.inf)
        store(at(scratch.scores, n), scores)
        peak = largest(scores)
        if peak > scratch.peaks[row]:
            decay = exp2(splat(scratch.peaks[row] - peak))
            scratch.peaks[row] = peak
            store(at(scratch.totals, row), load(at(scratch.totals, row)) * decay)
            for group in range(shape.head_groups):
                store(at(scratch.sums, group, row), load(at(scratch.sums, group, row)) * decay)
    for n in range(count):
        row = band + n
        weights = exp2(load(at(scratch.scores, n)) - scratch.peaks[row])
        store(at(scratch.scores, n), splat(0))
        store(at(scratch.totals, row), load(at(scratch.totals, row)) + weights)
        if is_scaled(layer):
            weights *= load(at(scratch.cache_scales, VALUES))
            end = first_seen + row // shape.queries_per_kv
            if end < LANES:  # unwritten scales may be anything
                weights = keep_lanes(weights, 0, end, 0)
        write_operand(number_format, at(scratch.weights, n * OPERAND_BYTES[number_format]), weights)
