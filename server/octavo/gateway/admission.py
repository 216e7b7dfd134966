"""Bounds the sequences that the server holds, and knows when accepted work has drained."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from octavo.diagnostics.errors import BadRequest, Overloaded


class Admission:
    def __init__(self, limit: int) -> None:
        self.held = 0
        self.idle = asyncio.Event()
        self.idle.set()
        self._limit, self._replies = limit, 0

    @contextlib.contextmanager
    def admit(self, sequences: int) -> Iterator[Callable[[], None]]:
        """Yields a function that frees one place early, so that a slow reader holds none."""
        if sequences > self._limit:
            raise BadRequest(
                f"Prompts times n is {sequences}; the most in one request is {self._limit}.",
                param="n",
            )
        if self.held + sequences > self._limit:
            raise Overloaded("The queue is full. Try again shortly.", code="queue_full")

        def free_one() -> None:
            nonlocal sequences
            sequences -= 1
            self.held -= 1

        self.held += sequences
        self._replies += 1
        self.idle.clear()
        try:
            yield free_one
        finally:
            self.held -= sequences
            self._replies -= 1
            if not self._replies:
                self.idle.set()
