"""Keeps a worker running, and routes each of its deltas to whoever asked."""

import asyncio
import itertools
import logging
import pickle
import time
from collections.abc import Callable
from typing import Protocol

from octavo.config.settings import Settings
from octavo.diagnostics.errors import ApiError, OctavoError, Unavailable
from octavo.gateway.start_watch import wait_for_failed_start
from octavo.gateway.worker_process import WorkerProcess, worker_process
from octavo.models.entries import hold
from octavo.protocol.messages import (
    SHUTDOWN_TIMEOUT_S,
    Abort,
    Delta,
    Failed,
    PoolingRequest,
    Ready,
    Report,
    Request,
    Sampling,
    Stats,
    Stop,
    Text,
)

log = logging.getLogger(__name__)

_MOST_CRASHES = 5  # in a row, each within _SETTLED_S of being ready
_SETTLED_S = 60
_FIRST_BACK_OFF_S = 0.25
_HURRIED_SHUTDOWN_S = 3


class Listener(Protocol):
    """Hears deltas up to a final one, or else one failure. After `abort`, it hears nothing."""

    def on_delta(self, delta: Delta) -> None: ...

    def on_failure(self, error: ApiError) -> None: ...


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        on_ready: Callable[[Ready], None],
        on_stats: Callable[[Stats], None],
    ) -> None:
        self._settings, self._on_ready, self._on_stats = settings, on_ready, on_stats
        self._worker: WorkerProcess | None = None  # only while it is ready
        self._listeners: dict[int, Listener] = {}
        self._ids = itertools.count()
        self._silent_since: float | None = None  # while a report is owed
        self._ready_at: float | None = None
        self._stall_timeout = settings.stall_timeout  # a back end may ask for longer
        self._stopping = False

    @property
    def is_ready(self) -> bool:
        return self._worker is not None

    def submit(self, prompt: list[int], sampling: Sampling, salt: str, listener: Listener) -> int:
        return self._submit(Request(next(self._ids), prompt, sampling, salt), listener)

    def submit_texts(self, texts: list[Text], listener: Listener) -> int:
        return self._submit(PoolingRequest(next(self._ids), texts), listener)

    def _submit(self, request: Request | PoolingRequest, listener: Listener) -> int:
        if not self._worker or self._stopping:
            raise Unavailable("The model is not ready.", code="not_ready")
        self._silent_since = self._silent_since or time.monotonic()
        self._worker.send(request)
        self._listeners[request.id] = listener
        return request.id

    def abort(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None) and self._worker:
            self._worker.send(Abort(request_id))

    def close(self, error: ApiError) -> None:
        """End every request, and take no more."""
        self._stopping = True
        self._fail_all(error)

    def _fail_all(self, error: ApiError) -> None:
        for request_id in list(self._listeners):
            if listener := self._listeners.get(request_id):  # one may have aborted another
                self.abort(request_id)
                listener.on_failure(error)

    async def run(self, planned: Settings | None = None) -> None:
        """Until `stop`. Raises OctavoError when there is no point in starting the worker again."""
        self._settings = planned or self._settings
        crashes = 0
        while True:
            started = time.monotonic()
            async with worker_process(self._settings) as worker:
                await self._converse(worker)
            if self._stopping:
                return
            if self._ready_at is None:
                raise OctavoError(
                    "The worker ended while loading. If no cause is above, check memory."
                )
            settled = started < self._ready_at < time.monotonic() - _SETTLED_S
            crashes = 1 if settled else crashes + 1
            if crashes == _MOST_CRASHES:
                raise OctavoError(f"The worker failed {crashes} times in a row.")
            delay_s = _FIRST_BACK_OFF_S * 2 ** (crashes - 1)
            log.error("The worker ended unexpectedly. Restarting it in %.2f s", delay_s)
            await asyncio.sleep(delay_s)

    async def stop(self, running: asyncio.Task[None], hurry: asyncio.Event) -> None:
        """End the task that runs `run`. An engine that is up gets to shut down."""
        self._stopping = True
        if self._worker:
            self._worker.send(Stop())
            hurried = asyncio.create_task(hurry.wait())
            await asyncio.wait(
                [running, hurried], timeout=SHUTDOWN_TIMEOUT_S, return_when="FIRST_COMPLETED"
            )
            hurried.cancel()
            await asyncio.wait([running], timeout=_HURRIED_SHUTDOWN_S)
        running.cancel()
        await asyncio.wait([running])

    async def _converse(self, worker: WorkerProcess) -> None:
        watchdog: asyncio.Task[str | None] = asyncio.create_task(self._watch_start(worker))
        try:
            async for event in worker.events():
                match event:
                    case Report():
                        self._dispatch(event)
                    case Ready():
                        watchdog.cancel()
                        watchdog = asyncio.create_task(self._watch_steps(worker))
                        await asyncio.to_thread(self._on_ready, event)
                        self._stall_timeout = event.stall_timeout
                        self._settings = pickle.loads(event.settings)
                        for entry in self._settings.entries:  # for the next worker
                            hold(entry, self._settings)
                        self._worker, self._ready_at = worker, time.monotonic()
                    case Failed():
                        raise OctavoError(event.reason)
            if watchdog.done() and not self._worker:
                raise OctavoError(f"The starting worker {watchdog.result()}.")
        finally:
            watchdog.cancel()
            self._worker = self._silent_since = None
            self._fail_all(Unavailable("The model's worker failed.", code="worker_failed"))
            self._on_stats(Stats())

    def _dispatch(self, report: Report) -> None:
        self._on_stats(report.stats)
        for delta in report.deltas:
            if listener := self._listeners.get(delta.id):
                if delta.finish_reason:
                    del self._listeners[delta.id]
                listener.on_delta(delta)
        self._silent_since = time.monotonic() if self._listeners else None

    async def _watch_start(self, worker: WorkerProcess) -> str:
        failure = await wait_for_failed_start(worker.pid, self._settings)
        worker.kill()
        return failure

    async def _watch_steps(self, worker: WorkerProcess) -> None:
        """Every step reports, even in the middle of a long prompt, so silence means a hang."""
        while not self._silent_since or time.monotonic() < self._silent_since + self._stall_timeout:
            await asyncio.sleep(min(1, self._stall_timeout / 4))
        log.error("The worker made no progress for %g s (--stall-timeout)", self._stall_timeout)
        worker.kill()
