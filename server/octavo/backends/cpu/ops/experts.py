"""The experts' MLPs, as two ops.

A step's rows are grouped by expert, so that each expert's weights are read once, and unused ones
never. A slot is one row's place with one expert. A row sums its experts' outputs in the order of
their numbers, so its result does not depend on the other rows.
"""

import numpy as np

from octavo.backends.cpu.kernels.activations import ACTIVATIONS
from octavo.backends.cpu.kernels.layout import Step, even_parts, even_share
from octavo.backends.cpu.kernels.operands import OPERAND_BYTES, write_input
from octavo.backends.cpu.kernels.projection import (
    BAND_BYTES,
    Projection,
    even_band_rows,
    project,
    sums_of,
)
from octavo.backends.cpu.ops.gate import Gate, gated
from octavo.backends.cpu.ops.route import NO_EXPERT, Routing
from octavo.backends.cpu.program import Program
from octavo.models.formats.tensors import Array
from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.memory import LINE_BYTES, copy_line, copy_word
from octavo.simd.structs import Address, Floats, Integers, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, load, splat, store

_LINE_INTEGERS = LINE_BYTES // 4


class Experts(Struct):
    gate: Gate  # the down matrix's operands are [groups, slots] for each expert in turn
    routing: Routing
    starts: Integers  # [experts + 1] each expert's first slot
    slot_rows: Integers
    slot_weights: Floats
    active: Integers  # the experts that have slots, and then NO_EXPERT
    gathered: Address  # [threads, gathered bytes] the operands of one expert's rows
    gathered_bytes: int
    gathered_for: Integers  # a line for each thread, which starts with that expert
    totals: Address  # [threads, most rows, 64] a panel of the output, as it is summed
    most_rows: int
    outputs: Address  # [rows, panels, 64]
    has_shared: bool  # if so, `outputs` starts with the shared expert's


def add_experts(
    program: Program,
    routing: Routing,
    gate_up: Projection,
    down: Projection,
    activation: str,
    shared: Array | None,
) -> Array:
    """Returns the outputs, which replace the `shared` expert's if there is one."""
    rows, threads, panels = program.max_rows, program.threads, down.matrix.panels // routing.experts
    outputs = program.buffer("experts", rows, panels, LANES) if shared is None else shared
    experts = Experts(
        Gate(gate_up, down, ACTIVATIONS[activation]),
        routing,
        program.buffer("expert starts", routing.experts + 1, dtype=np.int32),
        program.buffer("slot rows", rows * routing.top_k, dtype=np.int32),
        program.buffer("slot weights", rows * routing.top_k),
        program.buffer("active experts", routing.experts + 1, dtype=np.int32),
        program.buffer("gathered", threads, gate_up.operands.nbytes, dtype=np.uint8),
        gate_up.operands.nbytes,
        program.buffer("gathered for", threads, _LINE_INTEGERS, dtype=np.int32),
        program.buffer("expert totals", threads, rows, LANES),
        rows,
        outputs,
        shared is not None,
    )
    program.add((group_rows, experts), (gate_experts, experts))
    program.add((count_sums, experts), (sum_experts, experts))
    return outputs


@entry
def group_rows(experts: Experts, step: Step) -> int:
    """A counting sort. A task is then one group of one active expert's inner values."""
    routing, starts, choices = experts.routing, experts.starts, step.rows * experts.routing.top_k
    for expert in range(routing.experts + 1):
        starts[expert] = 0
    for choice in range(choices):
        if routing.choices[choice] != NO_EXPERT:
            starts[routing.choices[choice]] += 1
    active = slots = 0
    for expert in range(routing.experts + 1):
        if starts[expert]:
            experts.active[active] = expert
            active += 1
        slots += starts[expert]
        starts[expert] = slots  # its end, until its slots are filled backwards
    experts.active[active] = NO_EXPERT
    for choice in range(choices - 1, -1, -1):
        expert = routing.choices[choice]
        if expert != NO_EXPERT:
            starts[expert] -= 1
            experts.slot_rows[starts[expert]] = choice // routing.top_k
            experts.slot_weights[starts[expert]] = routing.weights[choice]
    for thread in range(step.threads):
        experts.gathered_for[thread * _LINE_INTEGERS] = NO_EXPERT
    return active * experts.gate.down.matrix.groups


@entry
def gate_experts(experts: Experts, step: Step, thread: int, task: int) -> None:
    gate_up, down = experts.gate.gate_up, experts.gate.down
    groups, width, sums = down.matrix.groups, gate_up.width, sums_of(gate_up, thread)
    rank, group = divmod(task, groups)
    expert = experts.active[rank]
    rows, inner = _slots_of(experts, expert)
    operands, start = _gather(experts, step, thread, expert), (expert * groups + group) * width
    next_expert = max(expert, experts.active[rank + 1])
    after = start + width if group + 1 < groups else next_expert * groups * width
    band_rows = even_band_rows(rows, 1)
    for first in range(0, rows, band_rows):
        count = min(band_rows, rows - first)
        for n in range(width):
            later = start + n + 1 if n + 1 < width else after
            project(gate_up, operands, rows, first, count, start + n, later, sums + n * BAND_BYTES)
        for n in range(count):
            write_input(down.matrix, inner, group, first + n, rows, gated(experts.gate, sums, n))


@inline
def _parts(experts: Experts, step: Step) -> tuple[int, int]:
    """Of the output: its panels, and its runs of rows."""
    panels = experts.gate.down.matrix.panels // experts.routing.experts
    return panels, min(step.rows, even_parts(step, panels))


@entry
def count_sums(experts: Experts, step: Step) -> int:
    panels, runs = _parts(experts, step)
    return panels * runs


@entry
def sum_experts(experts: Experts, step: Step, thread: int, task: int) -> None:
    """One panel of the output for one run of rows, from every expert that those have."""
    down, active, slot_rows = experts.gate.down, experts.active, experts.slot_rows
    panels, runs = _parts(experts, step)
    run, panel = divmod(task, panels)
    low, high = even_share(step.rows, runs, run)
    sums, totals = sums_of(down, thread), experts.totals + thread * experts.most_rows * VECTOR_BYTES
    outputs, stride = experts.outputs + panel * VECTOR_BYTES, panels * VECTOR_BYTES
    for row in range(low, high):
        x = splat(0)
        if experts.has_shared:
            x = load(outputs + row * stride) * experts.routing.shared_weights[row]
        store(totals + row * VECTOR_BYTES, x)
    rank, start, end = _next_within(experts, 0, low, high)
    first_expert = active[rank]
    while active[rank] != NO_EXPERT:
        expert, following = active[rank], _next_within(experts, rank + 1, low, high)
        later = active[following[0]]
        after = first_expert * panels + panel + 1 if later == NO_EXPERT else later * panels + panel
        rows, inner = _slots_of(experts, expert)
        band_rows = even_band_rows(end - start, 1)
        for slot in range(start, end, band_rows):
            count, first = min(band_rows, end - slot), slot - experts.starts[expert]
            project(down, inner, rows, first, count, expert * panels + panel, after, sums)
            for n in range(count):
                target = totals + slot_rows[slot + n] * VECTOR_BYTES
                x = load(sums + n * VECTOR_BYTES) * experts.slot_weights[slot + n]
                store(target, load(target) + x)
        rank, start, end = following
    for row in range(low, high):
        store(outputs + row * stride, load(totals + row * VECTOR_BYTES))


@kernel
def _next_within(experts: Experts, rank: int, low: int, high: int) -> tuple[int, int, int]:
    """The first active expert from `rank` on with any of those rows: its rank, and their slots."""
    start = end = 0
    while experts.active[rank] != NO_EXPERT:
        expert = experts.active[rank]
        start, end = int(experts.starts[expert]), int(experts.starts[expert + 1])
        while start < end and experts.slot_rows[start] < low:
            start += 1
        while start < end and experts.slot_rows[end - 1] >= high:
            end -= 1
        if start < end:
            break
        rank += 1
    return rank, start, end


@inline
def _slots_of(experts: Experts, expert: int) -> tuple[int, int]:
    """How many it has, and where their operands for the down matrix are."""
    first, down = np.int64(experts.starts[expert]), experts.gate.down
    offset = first * down.matrix.groups * OPERAND_BYTES[down.matrix.format]
    return experts.starts[expert + 1] - first, down.operands + offset


@kernel
def _gather(experts: Experts, step: Step, thread: int, expert: int) -> int:
    """The expert's rows as operands [groups, slots]. A thread's next task often needs the same."""
    gate_up, first, end = experts.gate.gate_up, experts.starts[expert], experts.starts[expert + 1]
    if end - first == step.rows:
        return int(gate_up.operands)
    start = target = int(experts.gathered + thread * experts.gathered_bytes)
    if experts.gathered_for[thread * _LINE_INTEGERS] != expert:
        experts.gathered_for[thread * _LINE_INTEGERS] = expert
        size, slot_rows = OPERAND_BYTES[gate_up.matrix.format], experts.slot_rows
        for group in range(gate_up.matrix.groups):
            plane = gate_up.operands + group * step.rows * size
            for slot in range(first, end):
                source = plane + slot_rows[slot] * size
                for offset in range(0, size - LINE_BYTES + 1, LINE_BYTES):
                    copy_line(target + offset, source + offset)
                copy_word(target + size - 8, source + size - 8)  # an int8 operand's trailer
                target += size
    return start
