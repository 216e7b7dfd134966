"""A whole forward pass in one call, shared among however many threads make that call.

The pass is a series of phases, each a number of tasks. A phase starts when the last has ended.
"""

from typing import Any

from octavo.backends.cpu.kernels.attention import attend
from octavo.backends.cpu.kernels.layout import (
    CHUNK_ROWS,
    DOWN,
    GATE_UP,
    MATRICES_PER_LAYER,
    OUTPUT,
    QKV,
    Decoder,
    Scratch,
    Step,
)
from octavo.backends.cpu.kernels.operands import PANEL_BYTES
from octavo.backends.cpu.kernels.projections import (
    copy_panel,
    finish_gate,
    finish_head,
    normalize,
    project,
)
from octavo.backends.cpu.kernels.sharing import claim, queue_start, wait_for
from octavo.simd.compiler import entry, inline
from octavo.simd.memory import add_to, at, offer_core, prefetch_all
from octavo.simd.tiles import WHOLE_TILES
from octavo.simd.vector import VECTOR_BYTES

HEAD = MATRICES_PER_LAYER  # the role of the last matrix
PHASES_PER_MATRIX = 2  # making its input, and multiplying
_NORM_ROWS = 4
_EARLY_BYTES = 128 << 10  # of the next weights, fetched while waiting


@inline
def _ceil_divide(count: Any, size: Any) -> Any:
    return (count + size - 1) // size


@inline
def _has_logits(step: Step, first: int, count: int) -> Any:
    return step.logits_before[first + count] > step.logits_before[first]


@entry
def run_step(decoder: Decoder, step: Step, scratch: Scratch, thread: int) -> None:
    threads = step.progress.shape[1] - 1
    shape, last = decoder.shape[0], len(decoder.matrices) - 1
    for phase in range(len(step.progress)):
        number, is_product = divmod(phase, PHASES_PER_MATRIX)
        matrix, layer = decoder.matrices[number], number // MATRICES_PER_LAYER
        role = HEAD if number == last else number % MATRICES_PER_LAYER
        rows = len(step.logit_rows) if role == HEAD else len(step.positions)
        operands, sums = at(step.operands, role), at(scratch.sums, 0)
        width = shape.head_groups if role == QKV else 2 if role == GATE_UP else 1  # in panels
        units = matrix.panels // width
        # With more threads than a narrow matrix has panels, its rows are shared out too.
        chunks = max(_ceil_divide(rows, CHUNK_ROWS), _ceil_divide(2 * threads, units))
        chunk_rows = WHOLE_TILES * max(1, _ceil_divide(rows, WHOLE_TILES * chunks))
        chunks = _ceil_divide(rows, chunk_rows)

        if is_product:
            tasks = units * chunks
        elif role == OUTPUT:
            tasks = len(step.attention_runs) * shape.kv_heads
        else:  # the gate has already made the down matrix's input
            tasks = 0 if role == DOWN else _ceil_divide(rows, _NORM_ROWS)

        # Past the last layer's keys and values, only rows with logits matter.
        is_tail = last - MATRICES_PER_LAYER < number < last
        offer_core()  # if another program is due a turn, better now than with a task in hand
        if is_product and role != HEAD:  # what this phase or the next will wait for
            following = decoder.matrices[number + 1]
            prefetch_all(following.input_gains, following.groups * VECTOR_BYTES)
        counters = at(step.progress, phase, 0)
        task, emptied = claim(counters, threads, tasks, thread, 0)
        done = 0
        while task >= 0:
            if is_product:
                unit, first = task // chunks, task % chunks * chunk_rows
                count = min(chunk_rows, rows - first)
                if is_tail and not _has_logits(step, first, count):
                    count = 0
                for n in range(width if count else 0):
                    panel = unit * width + n
                    project(matrix, operands, rows, first, count, panel, at(scratch.sums, n))
                if role == QKV:
                    finish_head(decoder, step, scratch, layer, unit, first, count)
                elif role == GATE_UP:
                    finish_gate(decoder, step, scratch, number, unit, first, count)
                else:
                    target = step.logits if role == HEAD else step.branch
                    cap = shape.logit_cap if role == HEAD else 0.0
                    copy_panel(at(target, first, unit), target.strides[0], sums, count, cap)
            elif role == OUTPUT:
                run = step.attention_runs[task // shape.kv_heads]
                if not is_tail or _has_logits(step, run.first_row, run.tokens):
                    attend(decoder, step, scratch, layer, task)
            else:
                for row in range(task * _NORM_ROWS, min(rows, (task + 1) * _NORM_ROWS)):
                    source = int(step.logit_rows[row]) if role == HEAD else row
                    normalize(decoder, step, number, operands, source, row, rows)
            task, emptied = claim(counters, threads, tasks, thread, emptied)
            done += 1

        finished = at(step.progress, phase, threads)
        if done:
            add_to(finished, done)
        coming = decoder.matrices[min(number + is_product, last)]
        column_bytes = coming.groups * PANEL_BYTES[coming.format]
        later = coming.weights + queue_start(thread, threads, coming.panels) * column_bytes
        wait_for(finished, tasks, later, _EARLY_BYTES)
