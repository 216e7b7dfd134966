"""A whole forward pass in one call, shared among however many threads make that call.

Each op's tasks are split into queues of neighbours, so that a thread streams through adjacent
weights. A thread empties its own queue and then the others', so one that is late just does less.
The thread that finishes an op plans the next, and announces how many tasks that has.
"""

from collections.abc import Sequence
from typing import Any

from octavo.backends.cpu.kernels.layout import Matrix, Step, even_share
from octavo.backends.cpu.kernels.operands import panel_start
from octavo.simd.amx import claim_tiles, release_tiles
from octavo.simd.compiler import inline, kernel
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


class Job(Struct):
    """New for each step, so that a thread that wakes after its step has ended finds no work."""

    table: Table
    step: Step
    counters: Address  # [ops + 1, EXTRA_COUNTERS + threads] lines of zeros


@kernel
def run_step(job: Job, thread: int) -> None:
    """Thread 0 starts the step, and returns only when it has ended."""
    table = job.table
    claim_tiles()
    if thread == 0:
        _announce(job, thread, 0)
    for index in range(table.length):
        coming = table.ops[index].coming
        later = panel_start(coming, even_share(coming.panels, job.step.threads, thread)[0])
        tasks = _await_tasks(_counters(job, index), later, _EARLY_BYTES if coming.panels else 0)
        if index + 1 < table.length:  # what this op or the next will wait for
            following = table.ops[index + 1].coming
            prefetch_all(following.input_scales, following.groups * VECTOR_BYTES)
        if tasks:
            offer_core()  # if another program is due a turn, better now than with a task in hand
            _work_on(job, thread, index, tasks)
    release_tiles()
    if thread == 0:
        _await_tasks(_counters(job, table.length), 0, 0)


@inline
def _counters(job: Job, index: int) -> Any:
    return job.counters + index * (EXTRA_COUNTERS + job.step.threads) * LINE_BYTES


@inline
def _announce(job: Job, thread: int, first: int) -> None:
    """Ops from `first` on, up to one with tasks to share. One past the last announces the end."""
    for index in range(first, job.table.length + 1):
        op = job.table.ops[index]
        tasks = call_entry(op.plan, op.plan_arguments, job.step) if index < job.table.length else 0
        shared = tasks if tasks > 1 else 0
        add_to(_counters(job, index) + _ANNOUNCED * LINE_BYTES, shared + 1)
        if shared:
            break
        if tasks:  # sooner done than handed over
            call_entry(op.run, op.run_arguments, job.step, thread, 0)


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
def _work_on(job: Job, thread: int, index: int, tasks: int) -> None:
    """Tasks are reported queue by queue, so that the next op never waits for a search."""
    op, counters, queues = job.table.ops[index], _counters(job, index), job.step.threads
    for turn in range(queues):
        queue, done = (thread + turn) % queues, 0
        counter = counters + (EXTRA_COUNTERS + queue) * LINE_BYTES
        start, end = even_share(tasks, queues, queue)
        size = end - start
        while size and observe(counter) < size:  # many can read a line at once, but only one add
            place = add_to(counter, 1)
            if place < size:
                call_entry(op.run, op.run_arguments, job.step, thread, start + place)
                done += 1
        if done and add_to(counters + _FINISHED * LINE_BYTES, done) + done == tasks:
            _announce(job, thread, index + 1)
        if observe(_counters(job, index + 1) + _ANNOUNCED * LINE_BYTES):
            break
