"""An MLP's first half: activation(gate) * up, into the down matrix's input.

Panels of the gate and up matrices alternate, so a pair makes one group of that input. An MLP
with no gate has one panel for each group, and may take its second factor from a table.
"""

import numpy as np

from octavo.backends.cpu.kernels.activations import ACTIVATIONS, activate, second_factor
from octavo.backends.cpu.kernels.layout import Matrix, Step
from octavo.backends.cpu.kernels.operands import write_input
from octavo.backends.cpu.kernels.projection import (
    BAND_BYTES,
    Projection,
    count_tasks,
    project_task,
    sums_of,
)
from octavo.backends.cpu.panels import widen_bfloat16
from octavo.backends.cpu.program import Program
from octavo.engine.interfaces import Batch
from octavo.simd.compiler import entry, inline
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, Vector, load, store

PAIR = 2  # the width of the gate and up projection


class Gate(Struct):
    gate_up: Projection
    down: Projection
    activation: int
    factors: Address = None  # [rows, groups, 64]


class TokenFactors:
    """The rows for a step's tokens, of the table among a matrix's constants."""

    def __init__(self, program: Program, matrix: Matrix) -> None:
        self._table = matrix.constants.view(np.uint16).reshape(-1, matrix.panels * LANES)
        self.rows = np.zeros((program.max_rows, matrix.panels * LANES), np.float32)

    def feed(self, batch: Batch) -> None:
        self.rows[: len(batch.token_ids)] = widen_bfloat16(self._table[batch.token_ids])


def add_gate(
    program: Program, gate_up: Projection, down: Projection, activation: str, by_token: bool = False
) -> None:
    factors = program.feed(TokenFactors, gate_up.matrix).rows if by_token else None
    gate = Gate(gate_up, down, ACTIVATIONS[activation], factors)
    program.add((count_tasks, gate_up), (apply_gate, gate), gate_up.matrix)


@inline
def gated(gate: Gate, sums: int, row: int) -> Vector:
    source = sums + row * VECTOR_BYTES
    x = activate(load(source), gate.activation)
    if gate.gate_up.width == PAIR:
        x *= second_factor(load(source + BAND_BYTES), gate.activation)
    return x


@entry
def apply_gate(gate: Gate, step: Step, thread: int, task: int) -> None:
    sums, down = sums_of(gate.gate_up, thread), gate.down
    group, first, count = project_task(gate.gate_up, step, sums, task)
    for n in range(count):  # apart, since the CPU overlaps rows better when each has less to do
        store(sums + n * VECTOR_BYTES, gated(gate, sums, n))
    for row in range(first, first + count):
        x = load(sums + (row - first) * VECTOR_BYTES)
        if gate.factors:
            x *= load(gate.factors + (row * down.matrix.groups + group) * VECTOR_BYTES)
        write_input(down.matrix, down.operands, group, row, step.rows, x)
