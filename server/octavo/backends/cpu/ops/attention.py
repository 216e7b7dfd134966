"""Attention over the paged cache: one kernel for every format, for prefill and decoding alike.

The softmax runs online over spans of 64 tokens, starts afresh in each segment, and merges the
segments in order. All are aligned to the start of the sequence. So a query's result is the same
whichever others share its task, and whether one thread takes its segments or many.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from octavo.backends.cpu.kernels import softmax
from octavo.backends.cpu.kernels.activations import soft_cap
from octavo.backends.cpu.kernels.layout import Step, is_skipped
from octavo.backends.cpu.kernels.operands import (
    ONE,
    OPERAND_BYTES,
    operand_scale,
    store_operand,
    write_input,
)
from octavo.backends.cpu.kernels.pages import (
    BLOCK_TOKENS,
    KEYS,
    PRODUCT_FORMATS,
    VALUES,
    WIDE_PANEL_BYTES,
    WIDE_STRIP_BYTES,
    Pages,
    block_table,
    is_scaled,
    page_at,
    product_format,
    read_page,
)
from octavo.backends.cpu.kernels.products import PRODUCTS, multiply
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.kernels.softmax import State, state_at
from octavo.backends.cpu.ops.attention_tasks import MOST_SLOTS, SEGMENT_TOKENS, Piece, Pieces
from octavo.backends.cpu.ops.qkv import Qkv
from octavo.backends.cpu.program import Program
from octavo.models.spec import Attention
from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.memory import add_to, load_float, store_float
from octavo.simd.structs import Address, Integers, Struct
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import (
    LANES,
    LOG2_E,
    VECTOR_BYTES,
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

_SPAN_BLOCKS = LANES // BLOCK_TOKENS
_SEGMENT_BLOCKS = SEGMENT_TOKENS // BLOCK_TOKENS
_BAND_QUERIES = 12  # whose scores stay in the first-level cache beside the span's panels
_HEADROOM = np.float32(8)  # in powers of two, so that a maximum is seldom raised twice
_SPANS_AHEAD = 2  # of prefetching
_NO_WINDOW = 1 << 30


class Scratch(Struct):
    """One thread's own."""

    panels: Address  # [keys and values, head groups] of a span
    scales: Address  # [keys and values, 64] of those panels
    scores: Address  # [band, 64]
    weights: Address  # [band] operands
    weight_scales: Address  # [band]
    states: Address  # [2] of all segments so far, and of the one in hand


class PagedAttention(Struct):
    pages: Pages
    queries: Address  # as the `qkv` op leaves them
    gates: Address  # likewise, if there are any
    sinks: Address  # float32 per head, if there are any
    queries_per_kv: int
    window: int
    soft_cap: float  # zero for none
    product: int
    output: Projection
    pieces: Sequence[Piece]
    piece_count: Integers  # [1]
    scratch: Sequence[Scratch]
    most_queries: int  # in a state of the scratch
    slots: Address  # [slots, KV heads] states
    split_queries: int  # in one of those
    arrivals: Address  # int64 [slots, KV heads] segments done, at a piece's first slot


def add_attention(program: Program, spec: Attention, qkv: Qkv, output: Projection) -> None:
    pages = qkv.pages
    per_kv, planes = spec.heads // spec.kv_heads, pages.groups + softmax.EXTRA_PLANES
    pieces = program.feed(Pieces, spec.kv_heads, per_kv)
    scratch = [
        Scratch(
            program.buffer(("panels", thread), 2, pages.groups, WIDE_PANEL_BYTES, dtype=np.uint8),
            program.buffer(("scales", thread), 2, LANES),
            program.buffer(("scores", thread), _BAND_QUERIES, LANES),
            program.buffer(("weights", thread), _BAND_QUERIES, LANES),
            program.buffer(("weight scales", thread), _BAND_QUERIES),
            program.buffer(("states", thread), 2, planes, pieces.most_queries, LANES),
        )
        for thread in range(program.threads)
    ]
    attention = PagedAttention(
        pages,
        qkv.queries,
        qkv.gates,
        qkv.projection.matrix.constants,
        per_kv,
        spec.window or _NO_WINDOW,
        spec.soft_cap or 0,
        program.address(PRODUCTS[PRODUCT_FORMATS[pages.format]]),
        output,
        pieces.table,  # type: ignore[arg-type]  # already laid out, so that it can change
        pieces.count,
        scratch,
        pieces.most_queries,
        program.buffer("slots", MOST_SLOTS, spec.kv_heads, planes, pieces.split_queries, LANES),
        pieces.split_queries,
        program.buffer("arrivals", MOST_SLOTS, spec.kv_heads, dtype=np.int64),
    )
    program.add((count_tasks, attention), (attend, attention))


@entry
def count_tasks(attention: PagedAttention, step: Step) -> int:
    tasks: int = attention.piece_count[0] * attention.pages.heads
    return tasks


@entry
def attend(attention: PagedAttention, step: Step, thread: int, task: int) -> None:
    """One piece against one KV head, into the output matrix's input."""
    pages, scratch, output = attention.pages, attention.scratch[thread], attention.output
    piece, head = attention.pieces[task // pages.heads], task % pages.heads
    if is_skipped(step, output.selection, piece.first_row, piece.tokens):
        return
    groups, per_kv = pages.groups, attention.queries_per_kv
    queries, is_split = piece.tokens * per_kv, piece.segment >= 0
    first_slot = (piece.slot - piece.segment) * pages.heads + head

    def state_of(segment: int) -> State:
        if is_split:
            slot = first_slot + segment * pages.heads
            return state_at(attention.slots, slot, groups, attention.split_queries)
        return state_at(scratch.states, min(segment, 1), groups, attention.most_queries)

    if is_split:
        _read_segment(attention, step, scratch, piece, head, piece.segment, state_of(piece.segment))
        arrivals = attention.arrivals + 8 * first_slot
        if add_to(arrivals, 1) + 1 < piece.segments:
            return  # the last thread to arrive merges them
        add_to(arrivals, -piece.segments)
    whole = state_of(0)
    for segment in range(piece.segments):
        part = state_of(segment)
        if not is_split:
            _read_segment(attention, step, scratch, piece, head, segment, part)
        if segment:
            softmax.merge(whole, part, queries)

    for query in range(queries):
        row, query_head = piece.first_row + query // per_kv, head * per_kv + query % per_kv
        weight, column = total(load(softmax.totals_at(whole, query))), query_head * groups
        if attention.sinks:
            sink = load_float(attention.sinks + 4 * query_head) * LOG2_E
            weight += largest(exp2(splat(sink - softmax.maximum_of(whole, query))))
        for group in range(groups):
            x = load(softmax.sums_at(whole, group, query)) * (ONE / weight)
            x = hadamard(x) if is_scaled(pages) else x
            if attention.gates:
                gate = row * output.matrix.groups + column + group
                x *= load(attention.gates + gate * VECTOR_BYTES)
            write_input(output.matrix, output.operands, column + group, row, step.rows, x)


@kernel
def _read_segment(
    attention: PagedAttention,
    step: Step,
    scratch: Scratch,
    piece: Piece,
    head: int,
    segment: int,
    state: State,
) -> None:
    pages, product = attention.pages, attention.product
    groups, per_kv, first = pages.groups, attention.queries_per_kv, piece.first_row
    queries, position = piece.tokens * per_kv, step.positions[first]
    oldest_block = max(0, position + 1 - attention.window) // BLOCK_TOKENS
    last_block = (position + piece.tokens - 1) // BLOCK_TOKENS
    table, size = block_table(pages, step, first), OPERAND_BYTES[product_format(pages)]
    keys_at, values_at = scratch.panels, scratch.panels + groups * WIDE_PANEL_BYTES
    softmax.clear(state, queries)

    def page(block: int) -> Any:
        # Outside the blocks that are held, any of those will do: its tokens get a weight of zero.
        return page_at(
            pages, step.block_ids[table + min(max(block, oldest_block), last_block)], head
        )

    # Each of a span's four parts (reading keys, reading values, and the two products) prefetches
    # one page: of a later span, or near the end one of the next head's, the likely next task.
    part = pages.page_bytes // (groups * STRIPS)
    seen_from = oldest_block // _SPAN_BLOCKS * _SPAN_BLOCKS
    first_block = max(seen_from, segment * _SEGMENT_BLOCKS)
    end_block = min(last_block + 1, (segment + 1) * _SEGMENT_BLOCKS)
    task_start, task_end = (
        (seen_from, last_block + 1) if piece.segment < 0 else (first_block, end_block)
    )
    for here in range(first_block, end_block, _SPAN_BLOCKS):
        is_last, start = here + _SPAN_BLOCKS > last_block, here * BLOCK_TOKENS
        ahead, shift = here + _SPANS_AHEAD * _SPAN_BLOCKS, 0
        if ahead >= task_end:
            ahead = task_start + (ahead - task_end) // _SPAN_BLOCKS * _SPAN_BLOCKS
            shift = pages.page_bytes
        # Stale integers are harmless at a weight of zero, but stale floats may be NaN.
        slots = last_block + 1 - here if is_last and is_scaled(pages) else _SPAN_BLOCKS
        for side, panels in ((KEYS, keys_at), (VALUES, values_at)):
            scales, later = scratch.scales + side * VECTOR_BYTES, page(ahead + side) + shift
            for slot in range(slots):
                read_page(pages, page(here + slot), side, panels, slot, scales, later)
        after_keys, after_values = page(ahead + 2) + shift, page(ahead + 3) + shift
        for band in range(max(0, start - position) * per_kv, queries, _BAND_QUERIES):
            count = min(_BAND_QUERIES, queries - band)
            for group in range(groups):
                query = ((head * groups + group) * step.rows + first) * per_kv + band
                operands = attention.queries + query * size
                keys = keys_at + group * WIDE_PANEL_BYTES, WIDE_STRIP_BYTES
                later = after_keys + group * STRIPS * part, part
                multiply(product, scratch.scores, operands, count, keys, later, part)
            _weigh(attention, scratch, state, band, count, position + 1 - start)
            for group in range(groups):
                sums = softmax.sums_at(state, group, band)
                values = values_at + group * WIDE_PANEL_BYTES, WIDE_STRIP_BYTES
                later = after_values + group * STRIPS * part, part
                multiply(product, sums, scratch.weights, count, values, later, part)


@inline
def _weigh(
    attention: PagedAttention,
    scratch: Scratch,
    state: State,
    band: int,
    count: int,
    first_seen: int,
) -> None:
    """Turn a band's scores into weights, and clear them. Query 0 sees `first_seen` of the span."""
    number_format, scaled = product_format(attention.pages), is_scaled(attention.pages)
    per_kv, window, cap = attention.queries_per_kv, attention.window, attention.soft_cap
    all_scores, operands, scales = scratch.scores, scratch.weights, scratch.scales
    least_seen, most_seen = first_seen + band // per_kv, first_seen + (band + count) // per_kv
    is_edge = least_seen < LANES or most_seen > window
    for n in range(count):
        query, scores = band + n, load(all_scores + n * VECTOR_BYTES)
        if scaled:
            scores *= load(scales + KEYS * VECTOR_BYTES)
        if cap:
            scores = soft_cap(scores, cap * LOG2_E)
        end = first_seen + query // per_kv if is_edge else LANES
        if is_edge:
            scores = keep_lanes(scores, end - window, end, -np.inf)
        if exceeds(scores, softmax.maximum_of(state, query)):
            softmax.raise_maximum(state, query, largest(scores) + _HEADROOM)
        weights, totals = (
            exp2(scores - softmax.maximum_of(state, query)),
            softmax.totals_at(state, query),
        )
        store(totals, load(totals) + weights)
        if scaled:
            weights *= load(scales + VALUES * VECTOR_BYTES)
            if is_edge:  # unwritten scales may be anything
                weights = keep_lanes(weights, end - window, end, 0)
        store(all_scores + n * VECTOR_BYTES, weights)
    # Loops of their own, since the CPU overlaps queries better when each has a short chain of work.
    for n in range(count):
        scale = operand_scale(number_format, load(all_scores + n * VECTOR_BYTES))
        store_float(scratch.weight_scales + 4 * n, scale)
    for n in range(count):
        source, target = all_scores + n * VECTOR_BYTES, operands + n * OPERAND_BYTES[number_format]
        store_operand(
            number_format, target, load(source), load_float(scratch.weight_scales + 4 * n)
        )
        store(source, splat(0))
