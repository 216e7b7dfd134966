"""Adds the last block's output to the residual stream, and norms that into matrices' inputs."""

from collections.abc import Sequence
from typing import NamedTuple

from octavo.backends.cpu.kernels.layout import LOGIT_ROWS, Step, ceil_divide, row_count
from octavo.backends.cpu.kernels.operands import write_input
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.kernels.rms import inverse_rms, normalize_in_place
from octavo.backends.cpu.program import Program
from octavo.models.formats.tensors import Array
from octavo.simd.compiler import entry
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, load, store

_TASK_ROWS = 4


class Branch(NamedTuple):
    """A block's output, which is yet to be added: after a norm of its own, if that has weights."""

    values: Array | None = None  # [rows, groups, 64]
    norm_weights: Array | None = None
    epsilon: float = 0


class Norm(Struct):
    size: int
    epsilon: float
    selection: int
    residual: Address  # [rows, groups, 64]
    branch: Address
    branch_norm_weights: Address
    branch_epsilon: float
    targets: Sequence[Projection]  # the norm's weights are among their input scales
    target_count: int


def add_norm(
    program: Program,
    residual: Array,
    branch: Branch,
    size: int,
    epsilon: float,
    targets: list[Projection],
) -> None:
    selection = targets[0].selection if targets else 0
    norm = Norm(size, epsilon, selection, residual, *branch, targets, len(targets))
    program.add((count_tasks, norm), (normalize, norm))


@entry
def count_tasks(norm: Norm, step: Step) -> int:
    return ceil_divide(row_count(step, norm.selection), _TASK_ROWS)


@entry
def normalize(norm: Norm, step: Step, thread: int, task: int) -> None:
    rows, groups = row_count(step, norm.selection), ceil_divide(norm.size, LANES)
    for row in range(task * _TASK_ROWS, min(rows, (task + 1) * _TASK_ROWS)):
        start = (step.logit_rows[row] if norm.selection == LOGIT_ROWS else row) * groups
        residual, branch = norm.residual + start * VECTOR_BYTES, norm.branch + start * VECTOR_BYTES
        weights = norm.branch_norm_weights
        if weights:
            normalize_in_place(branch, VECTOR_BYTES, norm.size, norm.branch_epsilon, weights)
        if norm.branch:
            for offset in range(0, groups * VECTOR_BYTES, VECTOR_BYTES):
                store(residual + offset, load(residual + offset) + load(branch + offset))
        scale = inverse_rms(residual, VECTOR_BYTES, norm.size, norm.epsilon)
        for index in range(norm.target_count):
            target = norm.targets[index]
            for group in range(groups):
                x = load(residual + group * VECTOR_BYTES) * scale
                write_input(target.matrix, target.operands, group, row, rows, x)
