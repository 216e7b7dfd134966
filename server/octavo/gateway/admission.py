"""Bounds the sequences that the server holds, and knows when accepted work has drained."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from octavo.diagnostics.errors import BadRequest, Overloaded

_LONGEST_WAIT_S = 120  # OpenAI's SDK gives up at once on more
_USUAL_SEQUENCE_S = 0.25  # on the slow side, since a client that is back too soon loses a retry


class Backlog:
    """Estimates when a full queue will have room, from the pace at which it moves."""

    def __init__(
        self, running: int, limit: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._running, self._limit, self._clock = running, limit, clock
        self._ended = self._busy_s = self._recorded_at = self._booked_until = 0.0
        self._reset()

    def record(self, held: int, ended: int) -> None:
        """To be called before each change: `held` is the count up to now."""
        if held < self._running:  # nothing waits, and the next burst may be of other lengths
            return self._reset()
        now, fading = self._clock(), (1 - 1 / (self._limit + 1)) ** ended
        self._busy_s = (self._busy_s + now - self._recorded_at) * fading
        self._ended = self._ended * fading + ended
        self._recorded_at = now
        return None

    def book(self, sequences: int) -> int:
        """Seconds until half the queue is gone, and also those who were turned away earlier.

        So clients come back one by one, to a server that has room and is not yet idle."""
        now = self._clock()
        each_s = (self._busy_s + now - self._recorded_at) / self._ended
        start = max(self._booked_until, now + each_s * self._limit / 2)
        wait_s = min(start + each_s * sequences - now, _LONGEST_WAIT_S)
        self._booked_until = now + wait_s
        return math.ceil(wait_s)

    def _reset(self) -> None:
        # Until sequences end, there is only the usual pace. It counts as one batch of them.
        self._ended = self._running
        self._busy_s = self._running * _USUAL_SEQUENCE_S
        self._recorded_at = self._booked_until = self._clock()


class Admission:
    def __init__(self, limit: int, backlog: Backlog | None = None) -> None:
        self.held = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self._limit, self._backlog, self._replies = limit, backlog, 0

    @contextlib.contextmanager
    def admit(self, sequences: int) -> Iterator[Callable[[], None]]:
        """Yields a function that frees one place early, so that a slow reader holds none."""
        if sequences > self._limit:
            raise BadRequest(
                f"Prompts times n is {sequences}; the most in one request is {self._limit}.",
                param="n",
            )
        if self.held + sequences > self._limit:
            wait_s = self._backlog.book(sequences) if self._backlog else 1
            error = Overloaded(f"The queue is full. Try again in {wait_s} s.", code="queue_full")
            error.retry_after_s = wait_s
            raise error

        def free_one() -> None:
            nonlocal sequences
            sequences -= 1
            self._add(-1)

        self._add(sequences)
        self._replies += 1
        self.idle.clear()
        try:
            yield free_one
        finally:
            self._add(-sequences)
            self._replies -= 1
            if not self._replies:
                self.idle.set()

    def _add(self, sequences: int) -> None:
        if self._backlog:
            self._backlog.record(self.held, ended=max(0, -sequences))
        self.held += sequences
