"""An MLP's first half: activation(gate) * up, into the down matrix's input.

Panels of the gate and up matrices alternate, so a pair makes one group of that input.
"""

from octavo.backends.cpu.kernels.activations import ACTIVATIONS, activate
from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.operands import write_input
from octavo.backends.cpu.kernels.projection import (
    BAND_BYTES,
    Projection,
    count_tasks,
    project_task,
    sums_of,
)
from octavo.backends.cpu.program import Program
from octavo.simd.compiler import entry, inline
from octavo.simd.structs import Struct
from octavo.simd.vector import VECTOR_BYTES, Vector, load

PAIR = 2  # the width of the gate and up projection


class Gate(Struct):
    gate_up: Projection
    down: Projection
    activation: int


def add_gate(program: Program, gate_up: Projection, down: Projection, activation: str) -> None:
    gate = Gate(gate_up, down, ACTIVATIONS[activation])
    program.add((count_tasks, gate_up), (apply_gate, gate), gate_up.matrix)


@inline
def gated(gate: Gate, sums: int, row: int) -> Vector:
    source = sums + row * VECTOR_BYTES
    return activate(load(source), gate.activation) * load(source + BAND_BYTES)


@entry
def apply_gate(gate: Gate, step: Step, thread: int, task: int) -> None:
    sums, down = sums_of(gate.gate_up, thread), gate.down
    pair, first, count = project_task(gate.gate_up, step, sums, task)
    for n in range(count):
        write_input(down.matrix, down.operands, pair, first + n, step.rows, gated(gate, sums, n))
