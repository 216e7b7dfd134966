"""Attention over the paged cache: one kernel for every format, for prefill and decoding alike.

The softmax runs online over spans of 64 tokens, starts afresh in each segment, and merges the
segments in order. All are aligned to the start of the sequence. So a row's result is the same
whichever rows share its task, and whether one thread takes its segments or many.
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
    SEGMENT_TOKENS,
    Decoder,
    Floats,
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
from octavo.backends.cpu.kernels.tally import clear, merge, peak_of, raise_peak, totals_at
from octavo.simd.compiler import inline, kernel
from octavo.simd.memory import add_to, at
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import (
    LANES,
    LOG2_E,
    exceeds,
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
_HEADROOM = np.float32(8)  # in powers of two, so that a row's peak is seldom raised twice
_SPANS_AHEAD = 2  # of prefetching
SEGMENT_BLOCKS = SEGMENT_TOKENS // BLOCK_TOKENS


@kernel
def attend(decoder: Decoder, step: Step, scratch: Scratch, index: int, task: int) -> None:
    """One run of tokens against one KV head of layer `index`, into the output matrix's input."""
    shape, layer = decoder.shape[0], decoder.layers[index]
    groups, per_kv = shape.head_groups, shape.queries_per_kv
    run, head = step.attention_runs[task // shape.kv_heads], task % shape.kv_heads
    rows, first_tally = run.tokens * per_kv, run.tally - run.segment
    if run.segment >= 0:
        _read_segment(
            decoder, step, scratch, layer, run, head, run.segment, step.tallies[run.tally, head]
        )
        if add_to(at(step.arrivals, index, first_tally, head), 1) + 1 < run.segments:
            return  # the last thread to arrive merges them
    whole = scratch.tallies[0] if run.segment < 0 else step.tallies[first_tally, head]
    for segment in range(run.segments):
        if run.segment < 0:
            part = scratch.tallies[min(segment, 1)]
            _read_segment(decoder, step, scratch, layer, run, head, segment, part)
        else:
            part = step.tallies[first_tally + segment, head]
        if segment:
            merge(whole, part, rows)

    matrix = decoder.matrices[index * MATRICES_PER_LAYER + OUTPUT]
    operands = at(step.operands, OUTPUT)
    for row in range(rows):
        share = ONE / total(load(totals_at(whole, row)))
        for group in range(groups):
            x = load(at(whole, group, row)) * share
            x = hadamard(x) if is_scaled(layer) else x
            column = (head * per_kv + row % per_kv) * groups + group
            write_input(
                matrix, operands, column, run.first_row + row // per_kv, len(step.positions), x
            )


@kernel
def _read_segment(
    decoder: Decoder,
    step: Step,
    scratch: Scratch,
    layer: Record,
    run: Record,
    head: int,
    segment: int,
    tally: Floats,
) -> None:
    shape = decoder.shape[0]
    groups, per_kv, step_rows = shape.head_groups, shape.queries_per_kv, len(step.positions)
    first, rows = run.first_row, run.tokens * per_kv
    position = int(step.positions[first])
    last_block = (position + run.tokens - 1) // BLOCK_TOKENS
    table, head_offset = step.table_starts[first], layer.cache_offset + head * layer.page_bytes
    number_format = product_format(layer)
    size = OPERAND_BYTES[number_format]
    clear(tally, rows)

    def page(block: int) -> Any:
        # Past the end, any page will do: its tokens get a weight of zero.
        return at(decoder.cache, step.block_ids[table + min(block, last_block)]) + head_offset

    # Each of a span's four parts (reading keys, reading values, and the two products) prefetches
    # one page: of a later span, or near the end one of the next head's, the likely next task.
    part = layer.page_bytes // (groups * STRIPS)
    seen_from = max(0, position + 1 - layer.window) // LANES * SPAN_BLOCKS
    first_block = max(seen_from, segment * SEGMENT_BLOCKS)
    end_block = min(last_block + 1, (segment + 1) * SEGMENT_BLOCKS)
    task_start, task_end = (
        (seen_from, last_block + 1) if run.segment < 0 else (first_block, end_block)
    )
    for here in range(first_block, end_block, SPAN_BLOCKS):
        is_last, start = here + SPAN_BLOCKS > last_block, here * BLOCK_TOKENS
        ahead, shift = here + _SPANS_AHEAD * SPAN_BLOCKS, 0
        if ahead >= task_end:
            ahead = task_start + (ahead - task_end) // SPAN_BLOCKS * SPAN_BLOCKS
            shift = layer.page_bytes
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
            _weigh(shape, layer, scratch, tally, band, count, position + 1 - start)
            for group in range(groups):
                sums = at(tally, group, band)
                values = at(scratch.values, group), WIDE_STRIP_BYTES
                later = page(ahead + 3) + shift + group * STRIPS * part, part
                multiply(number_format, sums, at(scratch.weights, 0), count, values, later, part)


@inline
def _weigh(
    shape: Record,
    layer: Record,
    scratch: Scratch,
    tally: Floats,
    band: int,
    count: int,
    first_seen: int,
) -> None:
    """Turn a band's scores into weights, and clear them. Row 0 sees `first_seen` of the span."""
    number_format, per_kv = product_format(layer), shape.queries_per_kv
    least_seen, most_seen = first_seen + band // per_kv, first_seen + (band + count) // per_kv
    is_edge = least_seen < LANES or most_seen > layer.window
    for n in range(count):
        row, scores = band + n, load(at(scratch.scores, n))
        if is_scaled(layer):
            scores *= load(at(scratch.cache_scales, KEYS))
        if shape.score_cap:
            scores = soft_cap(scores, shape.score_cap * LOG2_E)
        end = first_seen + row // per_kv if is_edge else LANES
        if is_edge:
            scores = keep_lanes(scores, end - layer.window, end, -np.inf)
        if exceeds(scores, peak_of(tally, row)):
            raise_peak(tally, row, largest(scores) + _HEADROOM)
        weights = exp2(scores - peak_of(tally, row))
        store(totals_at(tally, row), load(totals_at(tally, row)) + weights)
        if is_scaled(layer):
            weights *= load(at(scratch.cache_scales, VALUES))
            if is_edge:  # unwritten scales may be anything
                weights = keep_lanes(weights, 0, end, 0)
        store(at(scratch.scores, n), weights)
    # A loop of its own, since the CPU overlaps rows better when each has a short chain of work.
    for n in range(count):
        operand = at(scratch.weights, n * OPERAND_BYTES[number_format])
        write_operand(number_format, operand, load(at(scratch.scores, n)))
        store(at(scratch.scores, n), splat(0))
