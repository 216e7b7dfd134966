"""A matrix whose outputs are kept as floats: a block's output, a router's logits or the model's."""

from octavo.backends.cpu.kernels.activations import soft_cap
from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.projection import Projection, count_tasks, project_task, sums_of
from octavo.backends.cpu.program import Program
from octavo.models.formats.tensors import Array
from octavo.simd.compiler import entry
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, load, store


class Linear(Struct):
    projection: Projection
    outputs: Address
    soft_cap: float  # zero for none


def add_linear(
    program: Program, projection: Projection, name: str, cap: float | None = None
) -> Array:
    """Returns the buffer called `name` that gets the outputs: [rows, panels, 64]."""
    outputs = program.buffer(name, program.max_rows, projection.matrix.panels, LANES)
    linear = Linear(projection, outputs, cap or 0)
    program.add((count_tasks, projection), (apply_linear, linear), projection.matrix)
    return outputs


@entry
def apply_linear(linear: Linear, step: Step, thread: int, task: int) -> None:
    projection, cap = linear.projection, linear.soft_cap
    sums, stride = sums_of(projection, thread), projection.matrix.panels * VECTOR_BYTES
    panel, first, count = project_task(projection, step, sums, task)
    target = linear.outputs + first * stride + panel * VECTOR_BYTES
    for n in range(count):
        x = load(sums + n * VECTOR_BYTES)
        store(target + n * stride, soft_cap(x, cap) if cap else x)
