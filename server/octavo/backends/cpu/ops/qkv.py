"""Projects, norms and rotates a step's heads: queries for attention, and the rest for the cache.

Heads come in the order queries, keys, values. RoPE's pairs of channels are neighbours.
"""

import numpy as np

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
from octavo.backends.cpu.program import Program
from octavo.engine.interfaces import Batch
from octavo.models.formats.tensors import Array
from octavo.models.rope import Rope
from octavo.models.spec import Attention
from octavo.simd.compiler import entry, inline
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, LOG2_E, VECTOR_BYTES, hadamard, load, store, swap_neighbours


class Qkv(Struct):
    projection: Projection  # a unit is a head
    pages: Pages
    queries_per_kv: int
    head_size: int
    epsilon: float
    scale: float
    rotations: Address  # [rows, 2, head groups, 64] cosines and signed sines
    queries: Address
    codes: Address  # a vector for each thread


class Rotations:
    """What turns each pair of neighbouring lanes, at each of a step's positions."""

    def __init__(self, program: Program, rope: Rope, width: int) -> None:
        self.turns = program.buffer(rope, program.max_rows, 2, width)
        self._frequencies, self._gains = np.zeros(width, np.float32), np.ones(width, np.float32)
        lanes = 2 * len(rope.frequencies)
        self._frequencies[:lanes] = np.outer(rope.frequencies, [-1, 1]).ravel()
        self._gains[:lanes] = rope.gain

    def feed(self, batch: Batch) -> None:
        # Angles are rounded to float32, as they were in training.
        angles = np.outer(batch.positions.astype(np.float32), self._frequencies).astype(np.float64)
        self.turns[: len(angles)] = np.stack([np.cos(angles), np.sin(angles)], 1) * self._gains


def add_qkv(program: Program, spec: Attention, projection: Projection, pages: Pages) -> Array:
    """Returns the queries: operands [KV heads, head groups, rows, queries per KV head]."""
    size = spec.heads * pages.groups * program.max_rows * LARGEST_OPERAND_BYTES
    qkv = Qkv(
        projection,
        pages,
        spec.heads // spec.kv_heads,
        spec.head_size,
        spec.qk_norms[0].epsilon if spec.qk_norms else 0,
        spec.scale,
        program.feed(Rotations, spec.rope, pages.groups * LANES).turns,
        queries := program.buffer("queries", size, dtype=np.uint8),
        program.buffer("codes", program.threads, LANES),
    )
    program.add((count_tasks, projection), (project_heads, qkv), projection.matrix)
    return queries


@entry
def project_heads(qkv: Qkv, step: Step, thread: int, task: int) -> None:
    sums, pages = sums_of(qkv.projection, thread), qkv.pages
    head, first, count = project_task(qkv.projection, step, sums, task)
    kv_head = head - pages.heads * qkv.queries_per_kv
    side = VALUES if kv_head >= pages.heads else KEYS
    for row in range(first, first + count):
        vectors = sums + (row - first) * VECTOR_BYTES
        if side == KEYS:
            _norm_and_rotate(qkv, head, row, vectors)
        if kv_head < 0:
            _write_query(qkv, step, head, row, vectors)
        else:
            block, token = divmod(step.positions[row], BLOCK_TOKENS)
            block_id = step.block_ids[block_table(pages, step, row) + block]
            page, codes = page_at(pages, block_id, kv_head % pages.heads), qkv.codes
            write_head(pages, page, side, token, vectors, BAND_BYTES, codes + thread * VECTOR_BYTES)


@inline
def _norm_and_rotate(qkv: Qkv, head: int, row: int, vectors: int) -> None:
    head_bytes, weights = qkv.pages.groups * VECTOR_BYTES, qkv.projection.matrix.norm_weights
    if weights:
        weights += head * head_bytes
        normalize_in_place(vectors, BAND_BYTES, qkv.head_size, qkv.epsilon, weights)
    for group in range(qkv.pages.groups):
        target = vectors + group * BAND_BYTES
        x, cosines = load(target), qkv.rotations + 2 * row * head_bytes + group * VECTOR_BYTES
        store(target, x * load(cosines) + swap_neighbours(x) * load(cosines + head_bytes))


@inline
def _write_query(qkv: Qkv, step: Step, head: int, row: int, vectors: int) -> None:
    groups, per_kv, number_format = qkv.pages.groups, qkv.queries_per_kv, product_format(qkv.pages)
    for group in range(groups):
        x = load(vectors + group * BAND_BYTES) * (qkv.scale * LOG2_E)
        query = ((head // per_kv * groups + group) * step.rows + row) * per_kv + head % per_kv
        target = qkv.queries + query * OPERAND_BYTES[number_format]
        write_operand(number_format, target, hadamard(x) if is_scaled(qkv.pages) else x)
