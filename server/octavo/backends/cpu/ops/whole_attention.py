"""Attention within texts that lie whole in one step, so with no cache: in both directions, or one.

A task rounds one text's keys and values to int16, with a scale for each channel, and multiplies
some of its queries by them. Heads of 32 channels share a group of 64, and nothing is padded to more
than 16 tokens. A query's result depends on its own text alone.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.activations import soft_cap
from octavo.backends.cpu.kernels.layout import INT16, Step, ceil_divide, groups_in, is_skipped
from octavo.backends.cpu.kernels.operands import ONE, TINY, write_input, write_operand
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.program import Program
from octavo.engine.interfaces import Batch
from octavo.models.formats.tensors import Array
from octavo.models.spec import Attention
from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.memory import LINE_BYTES, load_float, store_float
from octavo.simd.strips import multiply_strip, store_int16_pairs
from octavo.simd.structs import Address, Integers, Struct
from octavo.simd.tiles import STRIPS, WHOLE_TILES, Int16Product
from octavo.simd.vector import (
    LANES,
    LOG2_E,
    VECTOR_BYTES,
    absolute,
    exp2,
    keep_lanes,
    largest,
    load,
    maximum,
    splat,
    store,
    store_int16,
    total,
)

_BAND = WHOLE_TILES  # queries at a time
_STEPS, _OPERAND_BYTES = Int16Product.steps, Int16Product.operand_bytes
_BAND_OPERANDS, _BAND_VECTORS = _BAND * _OPERAND_BYTES, _BAND * VECTOR_BYTES
_STRIP_KEYS = LANES // STRIPS
_STRIP_BYTES = _STEPS * LINE_BYTES
_PANEL_BYTES = STRIPS * _STRIP_BYTES  # of a span of 64 tokens, by a group of 64 channels
_PER_LARGEST_CODE = np.float32(1 / 2047)
_SCALE_OFFSET, _WEIGHT_BITS = (
    Int16Product.scale_offset,
    np.log2(np.float32(Int16Product.input_limit)),
)
# Up to here, a query's weights share one scale. Past it, those that would round to zero add up.
_SHORT_TOKENS = 512
_LEAST_QUERIES = 8 * _BAND  # in a piece of a longer text: fewer would not repay rounding it again
_TASKS_PER_THREAD = 4
_NO_WINDOW = 1 << 30


class Piece(Struct):
    """Some of one text's queries. With a unit of keys and values, that is a task."""

    first_row: int  # of the text
    tokens: int
    first_query: int
    end_query: int


class Pieces:
    def __init__(self, program: Program, units: int) -> None:
        self.table, self.count = np.zeros(program.max_rows, Piece.dtype), np.zeros(1, np.int32)
        self._wanted = -(-_TASKS_PER_THREAD * program.threads // units)

    def feed(self, batch: Batch) -> None:
        most = max(_LEAST_QUERIES, len(batch.positions) // self._wanted // _BAND * _BAND)
        pieces = [
            (start, end - start, first, min(first + most, end - start))
            for start, end in pairwise(batch.token_starts.tolist())
            for first in range(0, end - start, most)
        ]
        self.table[: len(pieces)], self.count[0] = pieces, len(pieces)


class Scratch(Struct):
    """One thread's own."""

    keys: Address  # [groups, spans] panels, whose columns are tokens
    values: Address  # [groups, spans] panels, whose columns are channels; strips lie side by side
    scales: Address  # [keys and values, groups, 64]
    queries: Address  # [groups, band] operands
    scores: Address  # [spans, band, 64]
    weights: Address  # [spans, band] operands
    sums: Address  # [groups, band, 64]


class WholeAttention(Struct):
    heads: Address  # float32 [rows, units, groups, 64]: units of queries, then keys, then values
    kv_units: int  # a unit is a head, or those that share a group
    queries_per_kv: int
    groups: int  # in a unit
    unit_heads: int
    before: int  # how many keys a query sees on each side of its own
    after: int
    scale: float
    soft_cap: float  # zero for none
    output: Projection
    pieces: Sequence[Piece]
    piece_count: Integers  # [1]
    scratch: Sequence[Scratch]


def add_whole_attention(
    program: Program, spec: Attention, heads: Array, output: Projection
) -> None:
    """`heads` are the step's queries, keys and values: [rows, panels, 64]."""
    groups, spans = groups_in(spec.head_size), groups_in(program.max_rows)
    unit_heads = spec.heads * groups // output.matrix.groups
    pieces = program.feed(Pieces, spec.kv_heads // unit_heads)
    sizes = {
        "keys": groups * spans * _PANEL_BYTES,
        "values": groups * spans * _PANEL_BYTES,
        "scales": 2 * groups * VECTOR_BYTES,
        "queries": groups * _BAND_OPERANDS,
        "scores": spans * _BAND_VECTORS,
        "weights": spans * _BAND_OPERANDS,
        "sums": groups * _BAND_VECTORS,
    }
    scratch = [
        Scratch(*(program.buffer((x, thread), size, dtype=np.uint8) for x, size in sizes.items()))
        for thread in range(program.threads)
    ]
    before = (spec.window or _NO_WINDOW) - 1
    attention = WholeAttention(
        heads,
        spec.kv_heads // unit_heads,
        spec.heads // spec.kv_heads,
        groups,
        unit_heads,
        before,
        0 if spec.is_causal else before,
        spec.scale * LOG2_E,
        (spec.soft_cap or 0) * LOG2_E,
        output,
        pieces.table,  # type: ignore[arg-type]  # already laid out, so that it can change
        pieces.count,
        scratch,
    )
    program.add((count_tasks, attention), (attend, attention))


@entry
def count_tasks(attention: WholeAttention, step: Step) -> int:
    tasks: int = attention.piece_count[0] * attention.kv_units
    return tasks


@entry
def attend(attention: WholeAttention, step: Step, thread: int, task: int) -> None:
    scratch, output, groups = attention.scratch[thread], attention.output, attention.groups
    piece, kv_unit = attention.pieces[task // attention.kv_units], task % attention.kv_units
    first_row, queries = piece.first_row, piece.end_query - piece.first_query
    if is_skipped(step, output.selection, first_row + piece.first_query, queries):
        return
    _round_keys_and_values(attention, scratch, piece, kv_unit)
    for first in range(piece.first_query, piece.end_query, _BAND):
        count, row = min(_BAND, piece.end_query - first), first_row + first
        if is_skipped(step, output.selection, row, count):
            continue
        per_kv = attention.queries_per_kv
        for unit in range(kv_unit * per_kv, (kv_unit + 1) * per_kv):
            for group in range(groups):
                scales = load(scratch.scales + group * VECTOR_BYTES) * attention.scale
                for n in range(count):
                    x = load(_vector_at(attention, row + n, unit, group)) * scales
                    write_operand(INT16, scratch.queries + (group * _BAND + n) * _OPERAND_BYTES, x)
            _clear(scratch.sums, groups * _BAND)
            for head in range(attention.unit_heads):
                _attend_band(attention, scratch, piece.tokens, first, count, head)
            for group in range(groups):
                scales = load(scratch.scales + (groups + group) * VECTOR_BYTES)
                for n in range(count):
                    x = load(scratch.sums + (group * _BAND + n) * VECTOR_BYTES) * scales
                    column = unit * groups + group
                    write_input(output.matrix, output.operands, column, row + n, step.rows, x)


@inline
def _vector_at(attention: WholeAttention, row: int, unit: int, group: int) -> Any:
    units = attention.kv_units * (attention.queries_per_kv + 2)
    return attention.heads + ((row * units + unit) * attention.groups + group) * VECTOR_BYTES


@inline
def _clear(start: int, vectors: int) -> None:
    for n in range(vectors):
        store(start + n * VECTOR_BYTES, splat(0))


@kernel
def _round_keys_and_values(
    attention: WholeAttention, scratch: Scratch, piece: Piece, kv_unit: int
) -> None:
    groups, tokens = attention.groups, piece.tokens
    stride = _vector_at(attention, 1, 0, 0) - attention.heads
    for index in range(2 * groups):
        side, group = divmod(index, groups)
        unit = attention.kv_units * (attention.queries_per_kv + side) + kv_unit
        source, peaks = _vector_at(attention, piece.first_row, unit, group), splat(TINY)
        for token in range(tokens):
            peaks = maximum(absolute(load(source + token * stride)), peaks)
        scales = peaks * _PER_LARGEST_CODE
        store(scratch.scales + index * VECTOR_BYTES, scales)
        inverse, start = ONE / scales, group * ceil_divide(tokens, LANES) * _PANEL_BYTES
        if side:
            for token in range(0, tokens, 2):  # a last one's partner gets a weight of zero
                first = load(source + token * stride) * inverse
                second = load(source + min(token + 1, tokens - 1) * stride) * inverse
                store_int16_pairs(scratch.values + start + token // 2 * VECTOR_BYTES, first, second)
        else:
            codes = scratch.sums  # which is free for now
            for token in range(tokens):
                store_int16(codes, load(source + token * stride) * inverse)
                strip, column = divmod(token, _STRIP_KEYS)
                target = scratch.keys + start + strip * _STRIP_BYTES + 4 * column
                for pair in range(_STEPS):
                    store_float(target + pair * LINE_BYTES, load_float(codes + 4 * pair))


@kernel
def _attend_band(
    attention: WholeAttention, scratch: Scratch, tokens: int, first: int, count: int, head: int
) -> None:
    """Adds to `scratch.sums`, in the columns of that one of the unit's heads."""
    start, end = max(0, first - attention.before), min(tokens, first + count + attention.after)
    first_span, end_span = start // LANES, ceil_divide(end, LANES)
    steps, strips = _STEPS // attention.unit_heads, STRIPS // attention.unit_heads
    group_bytes = ceil_divide(tokens, LANES) * _PANEL_BYTES
    _clear(scratch.scores + first_span * _BAND_VECTORS, (end_span - first_span) * _BAND)
    for group in range(attention.groups):
        queries = scratch.queries + group * _BAND_OPERANDS
        for strip in range(start // _STRIP_KEYS, ceil_divide(end, _STRIP_KEYS)):
            scores = scratch.scores + strip // STRIPS * _BAND_VECTORS + strip % STRIPS * LINE_BYTES
            keys = scratch.keys + group * group_bytes + strip * _STRIP_BYTES
            multiply_strip(
                scores, queries, count, keys, LINE_BYTES, head * steps, (head + 1) * steps
            )
    for n in range(count):
        _weigh(attention, scratch, tokens, first + n, n, first_span, end_span)
    for group in range(attention.groups):
        for span in range(first_span, end_span):
            weights = scratch.weights + span * _BAND_OPERANDS
            pairs = min(_STEPS, ceil_divide(end - span * LANES, 2))
            for strip in range(head * strips, (head + 1) * strips):
                sums = scratch.sums + group * _BAND_VECTORS + strip * LINE_BYTES
                values = scratch.values + group * group_bytes + span * _PANEL_BYTES
                multiply_strip(
                    sums, weights, count, values + strip * LINE_BYTES, VECTOR_BYTES, 0, pairs
                )


@inline
def _weigh(
    attention: WholeAttention,
    scratch: Scratch,
    tokens: int,
    position: int,
    query: int,
    first_span: int,
    end_span: int,
) -> None:
    """The softmax of one of the band's queries, as operands."""
    start, end = position - attention.before, min(tokens, position + 1 + attention.after)
    row, cap = scratch.scores + query * VECTOR_BYTES, attention.soft_cap
    peaks, totals = splat(-np.inf), splat(0)
    for span in range(first_span, end_span):
        scores, key = row + span * _BAND_VECTORS, span * LANES
        if cap:
            store(scores, soft_cap(load(scores), cap))
        if key < start or key + LANES > end:
            store(scores, keep_lanes(load(scores), start - key, end - key, -np.inf))
        peaks = maximum(load(scores), peaks)
    floor, operands = largest(peaks) - _WEIGHT_BITS, scratch.weights + query * _OPERAND_BYTES
    for span in range(first_span, end_span):
        weights = exp2(load(row + span * _BAND_VECTORS) - floor)
        totals += weights
        if tokens > _SHORT_TOKENS:
            write_operand(INT16, operands + span * _BAND_OPERANDS, weights)
        else:
            store_int16(operands + span * _BAND_OPERANDS, weights)
    share = ONE / total(totals)
    for span in range(first_span, end_span):
        scale = operands + span * _BAND_OPERANDS + _SCALE_OFFSET
        store_float(scale, share * load_float(scale) if tokens > _SHORT_TOKENS else share)
