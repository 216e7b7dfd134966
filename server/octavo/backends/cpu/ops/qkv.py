"""Projects, norms and rotates a step's heads: queries for attention, and the rest for the cache.

Heads come in the order queries, keys, values, gates. RoPE's pairs of channels are neighbours.
"""

import numpy as np

from octavo.backends.cpu.kernels.activations import times_sigmoid
from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.operands import LARGEST_OPERAND_BYTES, OPERAND_BYTES, write_operand
from octavo.backends.cpu.kernels.pages import (
    BLOCK_TOKENS,
    KEYS,
    VALUES,
    Pages,
    block_table,
    is_scaled,
    page_at,
    product_format,
    write_head,
)
from octavo.backends.cpu.kernels.projection import (
    BAND_BYTES,
    Projection,
    count_tasks,
    project_task,
    sums_of,
)
from octavo.backends.cpu.kernels.rms import normalize_in_place
from octavo.backends.cpu.ops.linear import add_linear
from octavo.backends.cpu.program import Program
from octavo.engine.interfaces import Batch
from octavo.models.rope import Rope
from octavo.models.spec import Attention
from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.structs import Address, Floats, Struct
from octavo.simd.vector import (
    LANES,
    LOG2_E,
    VECTOR_BYTES,
    hadamard,
    load,
    splat,
    store,
    swap_neighbours,
)


class Qkv(Struct):
    projection: Projection  # a unit is a head
    pages: Pages
    queries_per_kv: int
    head_size: int
    normed_heads: int  # that have a norm of their own
    epsilon: float
    scale: float
    rotations: Address  # [rows, 2, head groups, 64] cosines and signed sines
    query_gains: Floats  # [rows]
    queries: Address  # operands [KV heads, head groups, rows, queries per KV head]
    gates: Address  # [rows, heads, head groups, 64]
    codes: Address  # a vector for each thread
    projected: Address  # [rows, panels, 64], where norms span the heads


class Rotations:
    """What turns each pair of neighbouring lanes, at each of a step's positions."""

    def __init__(self, program: Program, rope: Rope, width: int) -> None:
        self.turns = program.buffer(rope, program.max_rows, 2, width)
        self.query_gains, self._rope = np.ones(program.max_rows, np.float32), rope
        self._frequencies = np.array(rope.frequencies, np.float32)
        self.turns[:, 0, 2 * len(rope.frequencies) :] = 1  # these lanes do not turn

    def feed(self, batch: Batch) -> None:
        # Angles are rounded to float32, as they were in training.
        angles = np.outer(batch.positions.astype(np.float32), self._frequencies).astype(np.float64)
        turns = self.turns[: len(angles), :, : 2 * len(self._frequencies)]
        gain = np.float32(self._rope.gain)
        turns[:, 0, ::2] = turns[:, 0, 1::2] = np.cos(angles) * gain
        turns[:, 1, 1::2] = sines = np.sin(angles) * gain
        turns[:, 1, ::2] = -sines
        if growth := self._rope.query_growth:
            periods = batch.positions // self._rope.growth_period
            self.query_gains[: len(periods)] = 1 + growth * np.log1p(periods)


def add_qkv(program: Program, spec: Attention, projection: Projection, pages: Pages) -> Qkv:
    size = spec.heads * pages.groups * program.max_rows * LARGEST_OPERAND_BYTES
    rotations = program.feed(Rotations, spec.rope, pages.groups * LANES)
    has_head_norms = spec.qk_norms and not spec.norms_span_heads
    qkv = Qkv(
        projection,
        pages,
        spec.heads // spec.kv_heads,
        spec.head_size,
        spec.heads + spec.kv_heads * (2 if spec.value_norm else 1) if has_head_norms else 0,
        spec.qk_norms[0].epsilon if spec.qk_norms else 0,
        spec.scale,
        rotations.turns,
        rotations.query_gains,
        program.buffer("queries", size, dtype=np.uint8),
        program.buffer("gates", size, dtype=np.uint8) if spec.has_gate else None,
        program.buffer("codes", program.threads, LANES),
        add_linear(program, projection, "projected") if spec.norms_span_heads else None,
    )
    if spec.norms_span_heads:
        program.add((count_rows, qkv), (norm_across_heads, qkv))
    else:
        program.add((count_tasks, projection), (project_heads, qkv), projection.matrix)
    return qkv


@entry
def project_heads(qkv: Qkv, step: Step, thread: int, task: int) -> None:
    sums = sums_of(qkv.projection, thread)
    head, first, count = project_task(qkv.projection, step, sums, task)
    for n in range(count):
        _finish_head(qkv, step, thread, head, first + n, sums + n * VECTOR_BYTES, BAND_BYTES)


@entry
def count_rows(qkv: Qkv, step: Step) -> int:
    return step.rows


@entry
def norm_across_heads(qkv: Qkv, step: Step, thread: int, row: int) -> None:
    matrix, kv_heads = qkv.projection.matrix, qkv.pages.heads
    heads, head_bytes = kv_heads * qkv.queries_per_kv, qkv.pages.groups * VECTOR_BYTES
    start = qkv.projected + row * matrix.panels * VECTOR_BYTES
    for first, count in ((0, heads), (heads, kv_heads)):
        vectors, weights = start + first * head_bytes, matrix.norm_weights + first * head_bytes
        normalize_in_place(vectors, VECTOR_BYTES, count * qkv.head_size, qkv.epsilon, weights)
    for head in range(heads + 2 * kv_heads):
        _finish_head(qkv, step, thread, head, row, start + head * head_bytes, VECTOR_BYTES)


@kernel
def _finish_head(
    qkv: Qkv, step: Step, thread: int, head: int, row: int, vectors: int, stride: int
) -> None:
    """From one row of a projected head, whose groups lie `stride` bytes apart."""
    pages, heads = qkv.pages, qkv.pages.heads * qkv.queries_per_kv
    side, kv_head = divmod(head - heads, pages.heads)
    if head < qkv.normed_heads:
        weights = qkv.projection.matrix.norm_weights + head * pages.groups * VECTOR_BYTES
        normalize_in_place(vectors, stride, qkv.head_size, qkv.epsilon, weights)
    if side < VALUES:
        _rotate(qkv, row, vectors, stride)
    if side < KEYS:
        _write_query(qkv, step, head, row, vectors, stride)
    elif side <= VALUES:
        block, token = divmod(step.positions[row], BLOCK_TOKENS)
        page = page_at(pages, step.block_ids[block_table(pages, step, row) + block], kv_head)
        write_head(pages, page, side, token, vectors, stride, qkv.codes + thread * VECTOR_BYTES)
    else:
        first = (row * heads + head - heads - 2 * pages.heads) * pages.groups
        for group in range(pages.groups):
            gate = times_sigmoid(splat(1), load(vectors + group * stride))
            store(qkv.gates + (first + group) * VECTOR_BYTES, gate)


@inline
def _rotate(qkv: Qkv, row: int, vectors: int, stride: int) -> None:
    head_bytes = qkv.pages.groups * VECTOR_BYTES
    for group in range(qkv.pages.groups):
        target = vectors + group * stride
        x, cosines = load(target), qkv.rotations + 2 * row * head_bytes + group * VECTOR_BYTES
        store(target, x * load(cosines) + swap_neighbours(x) * load(cosines + head_bytes))


@inline
def _write_query(qkv: Qkv, step: Step, head: int, row: int, vectors: int, stride: int) -> None:
    groups, per_kv, number_format = qkv.pages.groups, qkv.queries_per_kv, product_format(qkv.pages)
    for group in range(groups):
        x = load(vectors + group * stride) * (qkv.scale * qkv.query_gains[row] * LOG2_E)
        query = ((head // per_kv * groups + group) * step.rows + row) * per_kv + head % per_kv
        target = qkv.queries + query * OPERAND_BYTES[number_format]
        write_operand(number_format, target, hadamard(x) if is_scaled(qkv.pages) else x)
