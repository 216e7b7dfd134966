"""The threads that share a step.

Helpers live in machine code, and sleep on a pipe between steps. Each that is sent a job sends it on
to a few more. So none needs Python's lock, and the last of 96 is only four wake-ups away.
"""

import collections
import os
import threading
import weakref

import numpy as np
from threadpoolctl import threadpool_limits

from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.runner import EXTRA_COUNTERS, Job, Table, run_step
from octavo.simd.compiler import entry
from octavo.simd.linker import Kernels, call_entry
from octavo.simd.memory import LINE_BYTES, add_to, observe, receive_word, send_word
from octavo.simd.structs import Address, Integers, Struct

_FAN_OUT = 4


class Member(Struct):
    thread: int
    inbox: int  # a pipe's end
    outboxes: Integers
    outbox_count: int
    job: Address  # int64 [1] the address of the latest
    jobs_done: Address  # int64 [1]


@entry
def take_part(job: Job, member: Member) -> None:
    for n in range(member.outbox_count):
        send_word(member.outboxes[n], member.job)
    run_step(job, member.thread)
    add_to(member.jobs_done, 1)


@entry
def follow(member: Member, take_part_at: int) -> None:
    """Until the pipe is closed."""
    while True:
        received = receive_word(member.inbox, member.job)
        if received == 0:
            break
        if received > 0:  # else a signal came
            call_entry(take_part_at, observe(member.job), member)


class Team:
    def __init__(self, kernels: Kernels, threads: int) -> None:
        # After any product of NumPy's, its threads would spin on our cores for most of a step.
        threadpool_limits(1, "blas")
        self._take_part, loop = kernels.bind(take_part), kernels.bind(follow)
        pipes = [os.pipe() for _ in range(1, threads)]
        inboxes = [-1, *(reading for reading, _ in pipes)]
        outboxes = np.array([writing for _, writing in pipes], np.int32)
        self._jobs_done, members = np.zeros((threads, 1), np.int64), []
        for thread, (inbox, done) in enumerate(zip(inboxes, self._jobs_done, strict=True)):
            own = outboxes[thread * _FAN_OUT :][:_FAN_OUT]
            members.append(Member(thread, inbox, own, len(own), np.zeros(1, np.int64), done))
        self._leader, address = members[0], kernels.address(take_part)
        helpers = [
            threading.Thread(target=loop, args=(member, address), name="kernels", daemon=True)
            for member in members[1:]
        ]
        for helper in helpers:
            helper.start()
        self._unfinished: collections.deque[Job] = collections.deque()  # by some late helper
        self.close = weakref.finalize(self, _dismiss, helpers, pipes, self._unfinished)

    def run(self, table: Table, step: Step) -> None:
        lines = (table.length + 1) * (EXTRA_COUNTERS + step.threads)
        self._unfinished.append(job := Job(table, step, np.zeros(lines * LINE_BYTES, np.uint8)))
        self._leader.job[0] = job.address
        self._take_part(job, self._leader)
        while len(self._unfinished) > self._jobs_done[0, 0] - self._jobs_done.min():
            self._unfinished.popleft()


def _dismiss(
    helpers: list[threading.Thread], pipes: list[tuple[int, int]], jobs: collections.deque[Job]
) -> None:
    """In order, so that whoever writes to a pipe has gone before it is closed."""
    for helper, (reading, writing) in zip(helpers, pipes, strict=True):
        os.close(writing)
        helper.join()
        os.close(reading)
    jobs.clear()
