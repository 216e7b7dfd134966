"""Adds the last block's output to the residual stream, and replaces that with its layer norm.

This is BERT's order. The norm is also written into the next matrix's input, if there is one.
"""

from collections.abc import Sequence

import numpy as np

from octavo.backends.cpu.kernels.layout import Step, ceil_divide, is_skipped
from octavo.backends.cpu.kernels.operands import ONE, write_input
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.program import Program
from octavo.simd.compiler import entry
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, keep_lanes, load, splat, store, total

_TASK_ROWS = 4


class LayerNorm(Struct):
    size: int
    epsilon: float
    is_centered: bool  # else it is an RMS norm
    selection: int
    residual: Address  # [rows, groups, 64]
    branch: Address
    parameters: Address  # [weights and biases, groups, 64], padded with zeros
    targets: Sequence[Projection]
    target_count: int


def add_layer_norm(program: Program, norm: LayerNorm) -> None:
    program.add((count_tasks, norm), (normalize, norm))


@entry
def count_tasks(norm: LayerNorm, step: Step) -> int:
    return ceil_divide(step.rows, _TASK_ROWS)


@entry
def normalize(norm: LayerNorm, step: Step, thread: int, task: int) -> None:
    groups, share = ceil_divide(norm.size, LANES), ONE / np.float32(norm.size)
    width = groups * VECTOR_BYTES
    for row in range(task * _TASK_ROWS, min(step.rows, (task + 1) * _TASK_ROWS)):
        if is_skipped(step, norm.selection, row, 1):
            continue
        residual, sums, squares = norm.residual + row * width, splat(0), splat(0)
        for offset in range(0, width, VECTOR_BYTES):
            x = load(residual + offset)
            if norm.branch:
                x += load(norm.branch + row * width + offset)
                store(residual + offset, x)
            sums += x
        mean = total(sums) * share if norm.is_centered else np.float32(0)
        for group in range(groups):
            x, left = load(residual + group * VECTOR_BYTES) - mean, norm.size - group * LANES
            if left < LANES:
                x = keep_lanes(x, 0, left, 0)
            squares += x * x
        scale = ONE / np.sqrt(total(squares) * share + norm.epsilon)
        for group in range(groups):
            place, weights = residual + group * VECTOR_BYTES, norm.parameters + group * VECTOR_BYTES
            x = (load(place) - mean) * scale * load(weights) + load(weights + width)
            store(place, x)
            for index in range(norm.target_count):
                target = norm.targets[index]
                write_input(target.matrix, target.operands, group, row, step.rows, x)
