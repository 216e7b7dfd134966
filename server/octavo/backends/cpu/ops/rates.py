"""For each token and head of a recurrence: the state's decay, and the strength of the write.

A gated delta net's matrix has a panel for each in turn. Mamba-2's step size sets both.
"""

from octavo.backends.cpu.kernels.activations import softplus, times_sigmoid
from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.projection import (
    BAND_BYTES,
    Projection,
    count_tasks,
    project_task,
    sums_of,
)
from octavo.backends.cpu.program import Program
from octavo.simd.compiler import entry, inline
from octavo.simd.memory import load_float
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import LANES, LOG2_E, VECTOR_BYTES, exp2, load, splat, store

DECAY, STRENGTH = range(2)
_STEP_BIAS, _LOG_DECAY, _SKIP, _CONSTANTS = range(4)  # a vector of each for every 64 heads


class Rates(Struct):
    projection: Projection
    units: int  # of 64 heads
    outputs: Address  # [rows, units, decay and strength, 64]


def add_rates(program: Program, projection: Projection) -> Rates:
    units = projection.matrix.panels // projection.width
    rates = Rates(projection, units, program.buffer("rates", program.max_rows, units, 2, LANES))
    program.add((count_tasks, projection), (project_rates, rates))
    return rates


@inline
def rate_of(rates: Rates, row: int, head: int, kind: int) -> float:
    vector = 2 * (row * rates.units + head // LANES) + kind
    return float(load_float(rates.outputs + vector * VECTOR_BYTES + 4 * (head % LANES)))


@inline
def skip_of(rates: Rates, head: int) -> float:
    """How much of a value goes straight to the output."""
    return float(load_float(_constant(rates, head // LANES, _SKIP) + 4 * (head % LANES)))


@inline
def _constant(rates: Rates, unit: int, kind: int) -> int:
    return int(rates.projection.matrix.constants + (unit * _CONSTANTS + kind) * VECTOR_BYTES)


@entry
def project_rates(rates: Rates, step: Step, thread: int, task: int) -> None:
    sums = sums_of(rates.projection, thread)
    unit, first, count = project_task(rates.projection, step, sums, task)
    for n in range(count):
        source = sums + n * VECTOR_BYTES
        target = rates.outputs + 2 * ((first + n) * rates.units + unit) * VECTOR_BYTES
        strength = size = softplus(load(source) + load(_constant(rates, unit, _STEP_BIAS)))
        store(target, exp2(size * load(_constant(rates, unit, _LOG_DECAY)) * LOG2_E))
        if rates.projection.width > 1:
            strength = times_sigmoid(splat(1), load(source + BAND_BYTES))
        store(target + STRENGTH * VECTOR_BYTES, strength)
