"""A short causal convolution of one group of channels, which carries on from step to step."""

from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.states import CELL, Run, States, in_ring, recent_at, saved_at
from octavo.simd.compiler import kernel
from octavo.simd.vector import VECTOR_BYTES, Vector, add_product, load, splat, store

TAPS = 4  # a narrower filter begins with zeros
FILTER_BYTES = (TAPS + 1) * VECTOR_BYTES  # the weights, oldest first, and then the bias
LINES_PER_CELL = CELL // TAPS  # of a saved state


@kernel
def convolve(
    states: States,
    step: Step,
    run: Run,
    cells: tuple[int, int],
    line: int,
    weights: int,
    inputs: int,
    row_bytes: int,
    outputs: int,
) -> None:
    """From the run's rows of `inputs` to adjacent `outputs`.

    Earlier inputs are number `line` of those that begin at the saved and the recent `cells`.
    """
    ring = recent_at(states, step, run, cells[1] + line)
    cell, offset = cells[0] + line // LINES_PER_CELL, line % LINES_PER_CELL * TAPS * VECTOR_BYTES
    saved = saved_at(states, step, run.source, cell) + offset

    def input_at(position: int) -> Vector:
        if position < 0:
            return splat(0)
        source = inputs + (position + run.row_offset) * row_bytes
        if position < run.start:
            source = saved + (run.start - 1 - position) * VECTOR_BYTES
        elif position < run.past:
            source = in_ring(ring, position)
        return load(source)

    for position in range(run.past, run.end):
        x = load(weights + TAPS * VECTOR_BYTES)
        for tap in range(TAPS):
            x = add_product(
                input_at(position + 1 - TAPS + tap), load(weights + tap * VECTOR_BYTES), x
            )
        store(outputs + (position - run.past) * VECTOR_BYTES, x)
    for stop in range(run.source + 1, run.end_stop):
        target = saved_at(states, step, stop, cell) + offset
        for age in range(TAPS - 1):
            store(target + age * VECTOR_BYTES, input_at(step.stop_positions[stop] - 1 - age))
    for position in range(max(run.past, run.end - CELL), run.end):
        store(in_ring(ring, position), input_at(position))
