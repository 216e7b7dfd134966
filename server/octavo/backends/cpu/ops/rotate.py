"""Norms and rotates a step's query and key heads where they lie, for attention without a cache."""

from octavo.backends.cpu.kernels.layout import Step, groups_in
from octavo.backends.cpu.kernels.rms import normalize_in_place
from octavo.backends.cpu.ops.qkv import Rotations
from octavo.backends.cpu.program import Program
from octavo.models.formats.tensors import Array
from octavo.models.spec import Attention
from octavo.simd.compiler import entry
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, load, store, swap_neighbours


class Rotate(Struct):
    heads: Address  # [rows, heads, groups, 64]: queries, keys, then values
    row_bytes: int
    count: int  # of query and key heads
    head_size: int
    head_bytes: int
    norm_weights: Address
    epsilon: float
    rotations: Address  # as in `qkv`


def add_rotate(program: Program, spec: Attention, heads: Array, norm_weights: Array | None) -> None:
    groups = groups_in(spec.head_size)
    rotate = Rotate(
        heads,
        heads[0].nbytes,
        spec.heads + spec.kv_heads,
        spec.head_size,
        groups * VECTOR_BYTES,
        norm_weights,
        spec.qk_norms[0].epsilon if spec.qk_norms else 0,
        program.feed(Rotations, spec.rope, groups * LANES).turns,
    )
    program.add((count_tasks, rotate), (rotate_row, rotate))


@entry
def count_tasks(rotate: Rotate, step: Step) -> int:
    return step.rows


@entry
def rotate_row(rotate: Rotate, step: Step, thread: int, row: int) -> None:
    size, cosines = rotate.head_bytes, rotate.rotations + 2 * row * rotate.head_bytes
    for head in range(rotate.count):
        start = rotate.heads + row * rotate.row_bytes + head * size
        if rotate.norm_weights:
            weights = rotate.norm_weights + head * size
            normalize_in_place(start, VECTOR_BYTES, rotate.head_size, rotate.epsilon, weights)
        for offset in range(0, size, VECTOR_BYTES):
            x, turn = load(start + offset), cosines + offset
            store(start + offset, x * load(turn) + swap_neighbours(x) * load(turn + size))
