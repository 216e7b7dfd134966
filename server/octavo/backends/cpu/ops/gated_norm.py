"""Gates and norms a recurrence's answers, into the output matrix's input."""

import numpy as np

from octavo.backends.cpu.kernels.activations import times_sigmoid
from octavo.backends.cpu.kernels.layout import Step, ceil_divide, is_skipped
from octavo.backends.cpu.kernels.operands import write_input
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.kernels.rms import inverse_rms
from octavo.backends.cpu.program import Program
from octavo.models.formats.tensors import Array
from octavo.models.spec import Mamba2, Recurrence
from octavo.simd.compiler import entry
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, load, store

_TASK_ROWS = 4


class GatedNorm(Struct):
    answers: Address  # [rows, groups, 64]
    projected: Address  # [rows, panels, 64], of which the last groups are the gates
    panels: int
    is_gated_first: bool
    span: int  # groups that are normed together
    fill: float  # the share of their lanes that are not padding
    epsilon: float
    output: Projection  # the norm's weights are among its input scales


def add_gated_norm(
    program: Program, spec: Recurrence, answers: Array, projected: Array, output: Projection
) -> None:
    groups, is_mamba = output.matrix.groups, isinstance(spec, Mamba2)
    span = groups // (spec.norm_groups if isinstance(spec, Mamba2) else spec.heads)
    fill, panels = spec.output.inputs / (groups * LANES), projected.shape[1]
    norm = GatedNorm(answers, projected, panels, is_mamba, span, fill, spec.norm.epsilon, output)
    program.add((count_tasks, norm), (gate_and_norm, norm))


@entry
def count_tasks(norm: GatedNorm, step: Step) -> int:
    return ceil_divide(step.rows, _TASK_ROWS)


@entry
def gate_and_norm(norm: GatedNorm, step: Step, thread: int, task: int) -> None:
    output, groups, size = norm.output, norm.output.matrix.groups, norm.span * LANES
    for row in range(task * _TASK_ROWS, min(step.rows, (task + 1) * _TASK_ROWS)):
        if is_skipped(step, output.selection, row, 1):
            continue
        answers = norm.answers + row * groups * VECTOR_BYTES
        gates = norm.projected + ((row + 1) * norm.panels - groups) * VECTOR_BYTES
        for first in range(0, groups, norm.span):
            start, epsilon = answers + first * VECTOR_BYTES, norm.epsilon * norm.fill
            scale = inverse_rms(start, VECTOR_BYTES, size, epsilon)
            for offset in range(
                first * VECTOR_BYTES, (first + norm.span) * VECTOR_BYTES, VECTOR_BYTES
            ):
                gate = load(gates + offset)
                store(answers + offset, load(answers + offset) * times_sigmoid(gate, gate))
            if norm.is_gated_first:
                scale = inverse_rms(start, VECTOR_BYTES, size, epsilon)
            for group in range(first, first + norm.span):
                x = load(answers + group * VECTOR_BYTES) * (scale * np.sqrt(norm.fill))
                write_input(output.matrix, output.operands, group, row, step.rows, x)
