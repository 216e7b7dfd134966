"""Adds the last block's output to the residual stream, and norms that into matrices' inputs."""

from collections.abc import Sequence
from typing import Any

from octavo.backends.cpu.kernels.layout import (
    LOGIT_ROWS,
    Step,
    ceil_divide,
    count_row_tasks,
    even_share,
    is_skipped,
    row_count,
)
from octavo.backends.cpu.kernels.operands import ONE, write_input
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.kernels.rms import inverse_rms, normalize_in_place
from octavo.backends.cpu.program import Program
from octavo.models.formats.tensors import Array
from octavo.simd.compiler import entry, kernel
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, load, store

_TASK_ROWS = 4


class Term(Struct):
    values: Address = None  # [rows, groups, 64]
    norm_weights: Address = None  # of a norm that it goes through, if any
    epsilon: float = 0


class Branch(Struct):
    """A block's output, which is yet to be added. With no values, there is none."""

    whole: Term = Term()
    first: Term = Term()  # if these have values, the whole is their sum, in the first's place
    second: Term = Term()
    sum_scale: float = 1


class Norm(Struct):
    size: int
    is_normed: bool
    epsilon: float
    selection: int
    residual: Address  # [rows, groups, 64]
    branch: Branch
    targets: Sequence[Projection]  # the norm's weights are among their input scales
    target_count: int


def add_norm(
    program: Program,
    residual: Array,
    branch: Branch,
    size: int,
    epsilon: float | None,
    targets: list[Projection],
) -> None:
    """With no `epsilon`, the matrices read the residual as it is."""
    selection = targets[0].selection if targets else 0
    is_normed = epsilon is not None
    norm = Norm(size, is_normed, epsilon or 0, selection, residual, branch, targets, len(targets))
    program.add((count_tasks, norm), (normalize, norm))


@entry
def count_tasks(norm: Norm, step: Step) -> int:
    return count_row_tasks(step, row_count(step, norm.selection), _TASK_ROWS)


@entry
def normalize(norm: Norm, step: Step, thread: int, task: int) -> None:
    rows, groups = row_count(step, norm.selection), ceil_divide(norm.size, LANES)
    first, end = even_share(rows, count_row_tasks(step, rows, _TASK_ROWS), task)
    for row in range(first, end):
        if is_skipped(step, norm.selection, row, 1):
            continue
        source = step.logit_rows[row] if norm.selection == LOGIT_ROWS else row
        offset, branch = source * groups * VECTOR_BYTES, norm.branch
        residual, scale = norm.residual + offset, ONE
        if branch.second.values:
            _normalize_term(branch.first, offset, norm.size)
            _add_term(branch.first.values + offset, branch.second, offset, norm.size, ONE)
        if branch.whole.values:
            _add_term(residual, branch.whole, offset, norm.size, branch.sum_scale)
        if norm.is_normed:
            scale = inverse_rms(residual, VECTOR_BYTES, norm.size, norm.epsilon)
        for index in range(norm.target_count):
            target = norm.targets[index]
            for group in range(groups):
                x = load(residual + group * VECTOR_BYTES) * scale
                write_input(target.matrix, target.operands, group, row, rows, x)


@kernel
def _normalize_term(term: Term, offset: int, size: int) -> None:
    if term.norm_weights:
        values = term.values + offset
        normalize_in_place(values, VECTOR_BYTES, size, term.epsilon, term.norm_weights)


@kernel
def _add_term(target: int, term: Term, offset: int, size: int, scale: Any) -> None:
    _normalize_term(term, offset, size)
    for place in range(0, ceil_divide(size, LANES) * VECTOR_BYTES, VECTOR_BYTES):
        store(target + place, (load(target + place) + load(term.values + offset + place)) * scale)
