"""How threads share a phase's tasks.

The tasks are split into queues of neighbours, so that a thread streams through adjacent weights.
A thread empties its own queue and then the others', so one that is late just does less.
"""

from typing import Any

from octavo.simd.compiler import inline
from octavo.simd.memory import LINE_BYTES, add_to, observe, prefetch, sleep, spin

# A wait longer than about one task means that another thread has lost its core: give up this one.
_SPINS_BEFORE_SLEEP = 20_000
_SLEEP_US = 50
_LINES_PER_SPIN = 4


@inline
def queue_start(queue: int, queues: int, tasks: int) -> Any:
    return queue * tasks // queues


@inline
def claim(counters: int, queues: int, tasks: int, thread: int, emptied: int) -> tuple[Any, Any]:
    """A task, or -1 if none is left, and how many queues this thread has now seen empty."""
    while emptied < queues:
        queue = (thread + emptied) % queues
        counter, start = counters + queue * LINE_BYTES, queue_start(queue, queues, tasks)
        size = queue_start(queue + 1, queues, tasks) - start
        if observe(counter) < size:  # many threads can read a line at once, but only one can add
            place = add_to(counter, 1)
            if place < size:
                return start + place, emptied
        emptied += 1
    return -1, emptied


@inline
def wait_for(finished: int, tasks: int, later: int, later_bytes: int) -> None:
    """Meanwhile prefetches `later`, so that memory is never idle."""
    spins, end = 0, later + later_bytes
    while observe(finished) < tasks:
        spins += 1
        if later < end:
            for _ in range(_LINES_PER_SPIN):
                prefetch(later)
                later += LINE_BYTES
        elif spins < _SPINS_BEFORE_SLEEP:
            spin()
        else:
            sleep(_SLEEP_US)
