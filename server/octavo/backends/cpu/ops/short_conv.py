"""A gated short convolution, into the output matrix's input.

The input matrix's panels come in threes: b, c and x.
"""

from octavo.backends.cpu.kernels.convolution import FILTER_BYTES, LINES_PER_CELL, convolve
from octavo.backends.cpu.kernels.layout import Step, ceil_divide, groups_in
from octavo.backends.cpu.kernels.operands import write_input
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.kernels.states import StateCells, States, run_of
from octavo.backends.cpu.ops.linear import add_linear
from octavo.backends.cpu.program import Program
from octavo.models.spec import ShortConv
from octavo.simd.compiler import entry
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, load, store

_TASK_GROUPS = 4


class GatedConvolution(Struct):
    states: States
    projected: Address  # [rows, groups, 3, 64]
    filters: Address
    output: Projection
    scratch: Address  # [threads, most rows, 64]
    most_rows: int


def short_conv_cells(spec: ShortConv) -> StateCells:
    groups = groups_in(spec.output.inputs)
    return StateCells(-(-groups // LINES_PER_CELL), groups)


def add_short_conv(program: Program, states: States, first: Projection, output: Projection) -> None:
    op = GatedConvolution(
        states,
        add_linear(program, first, "projected"),
        first.matrix.constants,
        output,
        program.buffer("convolved", program.threads, program.max_rows, LANES),
        program.max_rows,
    )
    program.add((count_tasks, op), (convolve_and_gate, op))


@entry
def count_tasks(op: GatedConvolution, step: Step) -> int:
    return step.chunks * ceil_divide(op.output.matrix.groups, _TASK_GROUPS)


@entry
def convolve_and_gate(op: GatedConvolution, step: Step, thread: int, task: int) -> None:
    output, groups = op.output, op.output.matrix.groups
    chunk, part = divmod(task, ceil_divide(groups, _TASK_GROUPS))
    run, row_bytes = run_of(step, chunk), 3 * groups * VECTOR_BYTES
    first, end = run.past + run.row_offset, run.end + run.row_offset
    convolved = op.scratch + thread * op.most_rows * VECTOR_BYTES
    for group in range(part * _TASK_GROUPS, min(groups, (part + 1) * _TASK_GROUPS)):
        b, weights = op.projected + 3 * group * VECTOR_BYTES, op.filters + group * FILTER_BYTES
        c, x = b + VECTOR_BYTES, b + 2 * VECTOR_BYTES
        for offset in range(first * row_bytes, end * row_bytes, row_bytes):
            store(x + offset, load(b + offset) * load(x + offset))
        convolve(op.states, step, run, (0, 0), group, weights, x, row_bytes, convolved)
        for row in range(first, end):
            y = load(c + row * row_bytes) * load(convolved + (row - first) * VECTOR_BYTES)
            write_input(output.matrix, output.operands, group, row, step.rows, y)
