"""The gated delta net and Mamba-2: one kernel, for prefill, decoding and drafts alike.

Token by token, a head's state would change as `S = decay * S + key x delta` and answer `query . S`.
Here it changes only at the end of each block of 16 positions. Within a block, an answer is that of
the state before the block, plus a weighted sum of the block's deltas so far. So decoding seldom
writes the state, a draft token never reaches it, and the bits do not depend on how tokens arrive.

A task is one chunk by a team: a few heads that share their queries and keys. The input matrix's
panels are all queries, then keys, values and gates.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.backends.cpu.kernels.activations import times_sigmoid
from octavo.backends.cpu.kernels.combine import combine
from octavo.backends.cpu.kernels.convolution import FILTER_BYTES, LINES_PER_CELL, convolve
from octavo.backends.cpu.kernels.layout import Step, groups_in
from octavo.backends.cpu.kernels.operands import ONE
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.kernels.rms import inverse_rms
from octavo.backends.cpu.kernels.states import (
    CELL,
    CELL_BYTES,
    Run,
    StateCells,
    States,
    in_ring,
    recent_at,
    run_of,
    saved_at,
)
from octavo.backends.cpu.ops.gated_norm import add_gated_norm
from octavo.backends.cpu.ops.linear import add_linear
from octavo.backends.cpu.ops.rates import DECAY, STRENGTH, Rates, add_rates, rate_of, skip_of
from octavo.backends.cpu.program import Program
from octavo.models.spec import GatedDelta, Recurrence
from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.memory import at, load_float, store_float
from octavo.simd.structs import Address, Floats, Struct
from octavo.simd.vector import LANES, VECTOR_BYTES, add_product, load, splat, store, total

_QUERY, _KEY = range(2)
_LARGEST_TEAM = 4
_LENGTH_EPSILON = 1e-6  # added to a query's or key's squared length, before dividing by the root
_NEGLIGIBLE = np.float32(1e-18)  # a weight, taken as zero to keep slow subnormals away


class Shape(Struct):
    """Of a team. A line is one group of channels: its queries', then keys', then values'.

    Its saved cells are each value line's state, [key channels, 64], and then the convolution's.
    Its recent cells are rings: each line's inputs, each line's results but the queries' (keys and
    deltas), and the decays, with a lane for each head.
    """

    heads: int
    key_groups: int
    value_groups: int
    lines: int
    line_cells: int  # of one value line's state
    state_cells: int
    saved_cells: int
    recent_cells: int

    @classmethod
    def of(cls, spec: Recurrence) -> "Shape":
        per_key = spec.heads // spec.key_heads
        heads = max(n for n in range(1, _LARGEST_TEAM + 1) if per_key % n == 0)
        keys, values = groups_in(spec.key_size), groups_in(spec.value_size)
        lines, line_cells = 2 * keys + heads * values, keys * LANES // CELL
        state = heads * values * line_cells
        saved, recent = state + -(-lines // LINES_PER_CELL), 2 * lines - keys + 1
        return cls(heads, keys, values, lines, line_cells, state, saved, recent)


class Scratch(Struct):
    """One thread's own."""

    lines: Address  # [lines, the run's tokens, 64] after the convolution
    state: Address  # [state cells], once it has changed
    matches: Floats  # [query and key, token, earlier token] of a block: products with their keys
    weights: Floats  # [query and key, earlier token]
    recalled: Address  # [value groups, query and key, token, 64] what the state answers


class RecurrenceOp(Struct):
    states: States
    shape: Shape
    teams: int
    key_heads: int
    key_size: int
    has_delta_rule: bool
    projected: Address  # [rows, panels, 64]
    panels: int
    filters: Address
    rates: Rates
    answers: Address  # [rows, heads, value groups, 64]
    scratch: Sequence[Scratch]


class Block(NamedTuple):
    """Where a task is."""

    run: Run
    team: int
    start: int  # position
    first: int  # of its new tokens
    end: int
    is_state_in_scratch: bool


def recurrence_cells(spec: Recurrence) -> StateCells:
    teams = spec.heads // (shape := Shape.of(spec)).heads
    return StateCells(teams * shape.saved_cells, teams * shape.recent_cells)


def add_recurrence(
    program: Program,
    spec: Recurrence,
    states: States,
    first: Projection,
    rates: Projection,
    output: Projection,
) -> None:
    shape, rows = Shape.of(spec), program.max_rows
    scratch = [
        Scratch(
            program.buffer(("lines", thread), shape.lines, rows, LANES),
            program.buffer(("state", thread), shape.state_cells, CELL, LANES),
            program.buffer(("matches", thread), 2, BLOCK_TOKENS, BLOCK_TOKENS),
            program.buffer(("token weights", thread), 2, BLOCK_TOKENS),
            program.buffer(("recalled", thread), shape.value_groups, 2, BLOCK_TOKENS, LANES),
        )
        for thread in range(program.threads)
    ]
    op = RecurrenceOp(
        states,
        shape,
        spec.heads // shape.heads,
        spec.key_heads,
        spec.key_size,
        isinstance(spec, GatedDelta),
        add_linear(program, first, "projected"),
        first.matrix.panels,
        first.matrix.constants,
        add_rates(program, rates),
        program.buffer("answers", rows, output.matrix.groups, LANES),
        scratch,
    )
    program.add((count_tasks, op), (recur, op))
    add_gated_norm(program, spec, op.answers, op.projected, output)


@entry
def count_tasks(op: RecurrenceOp, step: Step) -> int:
    return step.chunks * op.teams


@entry
def recur(op: RecurrenceOp, step: Step, thread: int, task: int) -> None:
    chunk, team = divmod(task, op.teams)
    run, scratch, shape = run_of(step, chunk), op.scratch[thread], op.shape
    _convolve_lines(op, step, scratch, run, team)
    is_state_in_scratch, stop = run.start == 0, run.source + 1
    if is_state_in_scratch:
        _clear(scratch.state, shape.state_cells * CELL)
    for start in range(run.start, run.end, BLOCK_TOKENS):
        end = start + BLOCK_TOKENS
        block = Block(
            run, team, start, max(start, run.past), min(end, run.end), is_state_in_scratch
        )
        if block.first < block.end:
            _match_keys(op, step, scratch, block)
            for head in range(shape.heads):
                _recall(op, step, scratch, block, head)
                _answer(op, step, scratch, block, head)
        if end < run.end or (stop < run.end_stop and step.stop_positions[stop] == end):
            for head in range(shape.heads):
                _absorb(op, step, scratch, block, head)
            is_state_in_scratch = True
        while stop < run.end_stop and step.stop_positions[stop] == end:
            for cell in range(shape.state_cells):
                target = saved_at(op.states, step, stop, team * shape.saved_cells + cell)
                for offset in range(0, CELL_BYTES, VECTOR_BYTES):
                    store(target + offset, load(scratch.state + cell * CELL_BYTES + offset))
            stop += 1


@inline
def _clear(start: int, vectors: int) -> None:
    for n in range(vectors):
        store(start + n * VECTOR_BYTES, splat(0))


@inline
def _line_at(scratch: Scratch, run: Run, line: int, position: int) -> int:
    return int(scratch.lines + (line * (run.end - run.past) + position - run.past) * VECTOR_BYTES)


@kernel
def _ring_of(op: RecurrenceOp, step: Step, block: Block, line: int) -> int:
    """Of a key or value line's results or, one past the last line, of the decays."""
    shape = op.shape
    cell = block.team * shape.recent_cells + shape.lines + line - shape.key_groups
    return recent_at(op.states, step, block.run, cell)


@kernel
def _state_at(op: RecurrenceOp, step: Step, scratch: Scratch, block: Block, cell: int) -> int:
    if block.is_state_in_scratch:
        return int(scratch.state + cell * CELL_BYTES)
    return saved_at(op.states, step, block.run.source, block.team * op.shape.saved_cells + cell)


@kernel
def _convolve_lines(op: RecurrenceOp, step: Step, scratch: Scratch, run: Run, team: int) -> None:
    shape, groups = op.shape, op.shape.key_groups
    key_head, line_bytes = team * op.key_heads // op.teams, (run.end - run.past) * VECTOR_BYTES
    cells = team * shape.saved_cells + shape.state_cells, team * shape.recent_cells
    for line in range(shape.lines):
        panel = (line // groups * op.key_heads + key_head) * groups + line % groups
        if line >= 2 * groups:
            panel = (
                2 * op.key_heads * groups + team * (shape.lines - 2 * groups) + line - 2 * groups
            )
        weights, inputs = op.filters + panel * FILTER_BYTES, op.projected + panel * VECTOR_BYTES
        outputs, row_bytes = scratch.lines + line * line_bytes, op.panels * VECTOR_BYTES
        convolve(op.states, step, run, cells, line, weights, inputs, row_bytes, outputs)
        for place in range(outputs, outputs + line_bytes, VECTOR_BYTES):
            store(place, times_sigmoid(load(place), load(place)))
    if op.has_delta_rule:  # keys get a length of one, and queries one of key_size ** -0.5
        size, epsilon = op.key_size, np.float32(_LENGTH_EPSILON / op.key_size)
        for side in range(2):
            for position in range(run.past, run.end):
                first = _line_at(scratch, run, side * groups, position)
                scale = inverse_rms(first, line_bytes, size, epsilon)
                scale /= np.float32(np.sqrt(size) if side == _KEY else size)
                for place in range(first, first + groups * line_bytes, line_bytes):
                    store(place, load(place) * scale)


@kernel
def _match_keys(op: RecurrenceOp, step: Step, scratch: Scratch, block: Block) -> None:
    """Keeps the new tokens' keys, and multiplies each new query and key by the block's keys."""
    run, groups = block.run, op.shape.key_groups
    _clear(at(scratch.matches, 0), 2 * BLOCK_TOKENS * BLOCK_TOKENS // LANES)
    for group in range(groups):
        keys = in_ring(_ring_of(op, step, block, groups + group), block.start)
        for position in range(block.first, block.end):
            token = position - block.start
            key = _line_at(scratch, run, groups + group, position)
            store(keys + token * VECTOR_BYTES, load(key))
            for side in range(1 + op.has_delta_rule):
                x = load(_line_at(scratch, run, side * groups + group, position))
                first = (side * BLOCK_TOKENS + token) * BLOCK_TOKENS
                for earlier in range(token + 1 - side):
                    scratch.matches[first + earlier] += total(
                        x * load(keys + earlier * VECTOR_BYTES)
                    )


@inline
def _recalled_at(scratch: Scratch, group: int, side: int, token: int) -> int:
    return int(scratch.recalled + ((2 * group + side) * BLOCK_TOKENS + token) * VECTOR_BYTES)


@kernel
def _recall(op: RecurrenceOp, step: Step, scratch: Scratch, block: Block, head: int) -> None:
    """What the state before the block answers to each new query and key. A cell at a time, which
    then stays in the first-level cache."""
    shape, count, sides = op.shape, block.end - block.first, 1 + op.has_delta_rule
    for group in range(shape.value_groups):
        for part in range(shape.line_cells):
            cell = (head * shape.value_groups + group) * shape.line_cells + part
            state = _state_at(op, step, scratch, block, cell)
            later = _state_at(op, step, scratch, block, min(cell + 1, shape.state_cells - 1))
            line, lane = divmod(part * CELL, LANES)
            for side in range(sides):
                sums = _recalled_at(scratch, group, side, block.first - block.start)
                if part == 0:
                    _clear(sums, count)
                first = _line_at(scratch, block.run, side * shape.key_groups + line, block.first)
                factors, half = (first + 4 * lane, VECTOR_BYTES, 4), side * CELL_BYTES // 2
                combine(sums, count, sums, ONE, factors, state, CELL, later + half)


@kernel
def _weigh(scratch: Scratch, decays: int, token: int) -> Any:
    """Fills the weights with what is left, at `token`, of each token's write and before it.
    Returns what is left of the state before the block."""
    left = ONE
    for earlier in range(token, -1, -1):
        scratch.weights[earlier] = left
        left *= load_float(decays + earlier * VECTOR_BYTES)
        if left < _NEGLIGIBLE:
            left = np.float32(0)
    return left


@kernel
def _answer(op: RecurrenceOp, step: Step, scratch: Scratch, block: Block, member: int) -> None:
    """Each new token's delta and answer, in turn."""
    shape, run, weights, matches = op.shape, block.run, scratch.weights, scratch.matches
    head, first_line = block.team * shape.heads + member, 2 * shape.key_groups
    decays = in_ring(_ring_of(op, step, block, shape.lines), block.start) + 4 * member
    for position in range(block.first, block.end):
        token, row = position - block.start, position + run.row_offset
        store_float(decays + token * VECTOR_BYTES, rate_of(op.rates, row, head, DECAY))
        left, strength = _weigh(scratch, decays, token), rate_of(op.rates, row, head, STRENGTH)
        for n in range(token + 1):
            weights[BLOCK_TOKENS + n] = (
                weights[n] * matches[(BLOCK_TOKENS + token) * BLOCK_TOKENS + n]
            )
            weights[n] *= matches[token * BLOCK_TOKENS + n]
        for group in range(shape.value_groups):
            line = first_line + member * shape.value_groups + group
            deltas = in_ring(_ring_of(op, step, block, line), block.start)
            value = _line_at(scratch, run, line, position)
            delta = load(value)
            if op.has_delta_rule:
                known = _recalled_at(scratch, group, _KEY, token)
                combine(known, 1, known, left, (at(weights, BLOCK_TOKENS), 0, 4), deltas, token, 0)
                delta = load(value) - load(known)
            store(deltas + token * VECTOR_BYTES, delta * strength)
            place = (row * op.teams * shape.heads + head) * shape.value_groups + group
            answer = op.answers + place * VECTOR_BYTES
            recalled = _recalled_at(scratch, group, _QUERY, token)
            combine(answer, 1, recalled, left, (at(weights, 0), 0, 4), deltas, token + 1, 0)
            store(answer, add_product(load(value), splat(skip_of(op.rates, head)), load(answer)))


@kernel
def _absorb(op: RecurrenceOp, step: Step, scratch: Scratch, block: Block, member: int) -> None:
    """Makes the state after the whole block, in the scratch."""
    shape, faded = op.shape, scratch.recalled
    decays = in_ring(_ring_of(op, step, block, shape.lines), block.start) + 4 * member
    left = _weigh(scratch, decays, BLOCK_TOKENS - 1)
    for value_line in range(member * shape.value_groups, (member + 1) * shape.value_groups):
        deltas = in_ring(_ring_of(op, step, block, 2 * shape.key_groups + value_line), block.start)
        for token in range(BLOCK_TOKENS):
            offset = token * VECTOR_BYTES
            store(faded + offset, load(deltas + offset) * scratch.weights[token])
        for part in range(shape.line_cells):
            cell, (line, lane) = value_line * shape.line_cells + part, divmod(part * CELL, LANES)
            keys = in_ring(_ring_of(op, step, block, shape.key_groups + line), block.start)
            target, factors = scratch.state + cell * CELL_BYTES, (keys + 4 * lane, 4, VECTOR_BYTES)
            source = _state_at(op, step, scratch, block, cell)
            combine(target, CELL, source, left, factors, faded, BLOCK_TOKENS, 0)
