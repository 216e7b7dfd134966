"""Sends a batch's rows through the server's own application, with no socket between."""

import asyncio
import contextlib
import gc
import logging
import signal
import sqlite3
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

import uvloop
from starlette.types import ASGIApp, Message

from octavo.cli.batch.ledger import Ledger
from octavo.cli.batch.rows import Row
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.gateway import limits
from octavo.gateway.app import create_app
from octavo.gateway.service import Service

log = logging.getLogger(__name__)

_READY_POLL_S = 0.05
_MOST_BYTES = limits.ALL_REQUESTS_BYTES // 2  # of rows under way, so that none gets a 429
_RESUME = "Run the same command to go on"


def run_batch(models: list[Settings], input_file: Path, output_file: Path) -> None:
    # A result does not stand for another model's.
    salt = repr([(each.model, each.revision, each.weights) for each in models]).encode()
    try:
        with contextlib.closing(Ledger(input_file, output_file, salt)) as ledger:
            if ledger.succeeded:
                log.info(
                    "%s has %d of %d rows already", output_file, ledger.succeeded, ledger.total
                )
            if ledger.succeeded + ledger.failed < ledger.total:
                gc.freeze()
                if stopped_by := uvloop.run(_run(models, ledger)):
                    log.warning(
                        "Stopped with %d of %d rows done. %s",
                        ledger.succeeded,
                        ledger.total,
                        _RESUME,
                    )
                    sys.exit(128 + stopped_by)
            ledger.tidy()
    except OSError as error:
        raise OctavoError(f"Cannot write {output_file}: {error.strerror}. {_RESUME}.") from error
    except sqlite3.OperationalError as error:
        raise OctavoError(f"Cannot keep the batch's index: {error}. Set TMPDIR.") from error
    log.info("%s has %d results and %d errors", output_file, ledger.succeeded, ledger.failed)
    if ledger.first_failure:
        first = "The first error is on line {}: {}".format(*ledger.first_failure)
        if not ledger.succeeded:
            raise OctavoError(first)
        log.warning("%s", first)


async def _run(models: list[Settings], ledger: Ledger) -> signal.Signals | None:
    """The signal that cut it short, if one did."""
    logging.getLogger("octavo.gateway").setLevel(logging.ERROR)  # each row's fate is in the output
    window = 2 * max(settings.max_num_seqs for settings in models)  # so that no step waits for rows
    service = Service([_unrestricted(settings, window) for settings in models], "")
    running = asyncio.create_task(service.run())
    work = asyncio.create_task(_Dispatcher(service, ledger, window).run())
    signals: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        if signals:
            service.hurry.set()
        signals.append(number)
        work.cancel()

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup has it
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    (first, *_), _ = await asyncio.wait([running, work], return_when="FIRST_COMPLETED")
    work.cancel()
    await asyncio.wait([work])
    await service.stop(running)
    if first.cancelled():
        return signals[0]
    first.result()  # raises why a model could not be served, or a result written
    return None


def _unrestricted(settings: Settings, window: int) -> Settings:
    """With no key, and a queue that holds `window` of the largest requests that a server takes."""
    places = window * (settings.max_num_seqs + settings.max_queued_requests)
    return settings.model_copy(update={"api_key": None, "max_queued_requests": places})


class _Dispatcher:
    def __init__(self, service: Service, ledger: Ledger, window: int) -> None:
        self._service, self._ledger, self._window = service, ledger, window
        self._app = create_app(service, lambda _: None)
        self._app.router.redirect_slashes = False  # so that every reply is JSON
        self._suspects: deque[Row] = deque()  # under way when a worker died
        self._rows = self._bytes = 0  # under way
        self._ended = asyncio.Event()

    async def run(self) -> None:
        ledger = self._ledger
        await self._until_ready()
        left = ledger.total - ledger.succeeded - ledger.failed
        with progress(f"Running {left} rows", left) as self._advance:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for row in ledger.pending():
                        await self._until(
                            lambda: self._rows < self._window and self._bytes < _MOST_BYTES
                        )
                        await self._clear_suspects()
                        self._rows += 1
                        self._bytes += len(row.body)
                        tasks.create_task(self._send(row))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            await self._clear_suspects()

    async def _send(self, row: Row) -> None:
        status, body = await _post(self._app, row)
        if status == 503:
            self._suspects.append(row)
        else:
            self._record(row, status, body)
        self._rows -= 1
        self._bytes -= len(row.body)
        self._ended.set()

    async def _clear_suspects(self) -> None:
        """One at a time, so that a row that kills the worker fails alone."""
        while self._suspects:
            await self._until(lambda: not self._rows)
            await self._until_ready()
            row = self._suspects.popleft()
            self._record(row, *await _post(self._app, row))
            await self._until_ready()

    def _record(self, row: Row, status: int, body: bytes) -> None:
        self._ledger.record(row, status, body)
        self._advance()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._ended.wait()
            self._ended.clear()

    async def _until_ready(self) -> None:
        while self._service.state != "ready":
            await asyncio.sleep(_READY_POLL_S)


async def _post(app: ASGIApp, row: Row) -> tuple[int, bytes]:
    headers = [(b"content-type", b"application/json"), (b"x-request-id", row.id.encode())]
    scope = {
        "type": "http",
        "method": "POST",
        "path": row.url,
        "query_string": b"",
        "headers": headers,
    }
    incoming: asyncio.Queue[Message] = asyncio.Queue()  # and then silence: this client never leaves
    incoming.put_nowait({"type": "http.request", "body": row.body})
    replies: list[Message] = []

    async def send(message: Message) -> None:
        replies.append(message)

    try:
        await app(scope, incoming.get, send)
    except Exception:  # which it raises once it has sent a 500
        log.exception("Line %d failed", row.line)
    return replies[0]["status"], b"".join(message["body"] for message in replies[1:])
