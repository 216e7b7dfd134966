"""A whole forward pass in one call, shared among however many threads make that call.

Each op's tasks are split into queues of neighbours, so that a thread streams through adjacent
weights. A thread empties its own queue and then the others', so one that is late just does less.
The thread that finishes an op plans the next, and announces how many tasks that has.
"""

from collections.abc import Sequence
from typing import Any

from octavo.backends.cpu.kernels.layout import Matrix, Step
from octavo.backends.cpu.kernels.operands import panel_start
from octavo.simd.compiler import entry, inline
from octavo.simd.linker import call_entry
from octavo.simd.memory import (
    LINE_BYTES,
    add_to,
    observe,
    offer_core,
    prefetch,
    prefetch_all,
    sleep,
    spin,
)
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import VECTOR_BYTES

_ANNOUNCED, _FINISHED, EXTRA_COUNTERS = range(3)  # each queue's counter follows these
_EARLY_BYTES = 128 << 10  # of the next weights, fetched while waiting
_LINES_PER_SPIN = 4
# A wait longer than about one task means that another thread has lost its core: give up this one.
_SPINS_BEFORE_SLEEP = 20_000
_SLEEP_US = 50


class Op(Struct):
    """Two entries, each with the address of its arguments."""

    plan: int  # (arguments, step): runs alone, and returns how many tasks there are
    plan_arguments: int
    run: int  # (arguments, step, thread, task)
    run_arguments: int
    coming: Matrix  # the next to be read in order, by this op or a later one; else empty


class Table(Struct):
    ops: Sequence[Op]
    length: int


class Progress(Struct):
    """New for each step, so that a thread that wakes after its step has ended finds no work."""

    counters: Address  # [ops + 1, EXTRA_COUNTERS + threads] lines of zeros


@entry
def run_step(table: Table, step: Step, progress: Progress, thread: int) -> None:
    if thread == 0:
        _announce(table, step, progress, 0)
    for index in range(table.length):
        op, counters = table.ops[index], _counters(step, progress, index)
        coming = op.coming
        later = panel_start(coming, _queue_start(thread, step.threads, coming.panels))
        tasks = _await_tasks(counters, later, _EARLY_BYTES if coming.panels else 0)
        offer_core()  # if another program is due a turn, better now than with a task in hand
        if index + 1 < table.length:  # what this op or the next will wait for
            following = table.ops[index + 1].coming
            prefetch_all(following.input_scales, following.groups * VECTOR_BYTES)
        done = 0
        task, emptied = _claim(counters, step.threads, tasks, thread, 0)
        while task >= 0:
            call_entry(op.run, op.run_arguments, step, thread, task)
            task, emptied = _claim(counters, step.threads, tasks, thread, emptied)
            done += 1
        if done and add_to(counters + _FINISHED * LINE_BYTES, done) + done == tasks:
            _announce(table, step, progress, index + 1)
    _await_tasks(_counters(step, progress, table.length), 0, 0)


@inline
def _counters(step: Step, progress: Progress, index: int) -> Any:
    return progress.counters + index * (EXTRA_COUNTERS + step.threads) * LINE_BYTES


@inline
def _announce(table: Table, step: Step, progress: Progress, first: int) -> None:
    """Ops from `first` on, up to one that has tasks. One past the last announces the end."""
    for index in range(first, table.length + 1):
        op = table.ops[index]
        tasks = call_entry(op.plan, op.plan_arguments, step) if index < table.length else 0
        add_to(_counters(step, progress, index) + _ANNOUNCED * LINE_BYTES, tasks + 1)
        if tasks:
            break


@inline
def _await_tasks(counters: int, later: int, later_bytes: int) -> Any:
    """Meanwhile prefetches `later`, so that memory is never idle."""
    spins, end, announced = 0, later + later_bytes, counters + _ANNOUNCED * LINE_BYTES
    while observe(announced) == 0:
        spins += 1
        if later < end:
            for _ in range(_LINES_PER_SPIN):
                prefetch(later)
                later += LINE_BYTES
        elif spins < _SPINS_BEFORE_SLEEP:
            spin()
        else:
            sleep(_SLEEP_US)
    return observe(announced) - 1


@inline
def _queue_start(queue: int, queues: int, tasks: int) -> Any:
    return queue * tasks // queues


@inline
def _claim(counters: int, queues: int, tasks: int, thread: int, emptied: int) -> tuple[Any, Any]:
    """A task, or -1 if none is left, and how many queues this thread has now seen empty."""
    while emptied < queues:
        queue = (thread + emptied) % queues
        counter = counters + (EXTRA_COUNTERS + queue) * LINE_BYTES
        start = _queue_start(queue, queues, tasks)
        size = _queue_start(queue + 1, queues, tasks) - start
        if observe(counter) < size:  # many threads can read a line at once, but only one can add
            place = add_to(counter, 1)
            if place < size:
                return start + place, emptied
        emptied += 1
    return -1, emptied
