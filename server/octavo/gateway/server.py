"""Runs the gateway on uvicorn, from binding the port to the exit."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator

import uvicorn
import uvloop

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.gateway.app import create_app
from octavo.gateway.connection import Connection, RequestMemory
from octavo.gateway.service import Service
from octavo.gateway.tls import check_certificate

log = logging.getLogger(__name__)

_UNREAD_TIMEOUT_MS = 120_000  # a client that reads nothing for this long is dropped
_FLUSH_S = 2  # for last replies to reach clients, after the drain
_GIL_TURN_S = 0.0005  # beside a busy thread, the loop waits this long after every system call
_KEEP_ALIVE_S = 75  # longer than clients' and load balancers', so that they close first


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once; a draining server must answer 503


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown address"
        raise OctavoError(
            f"Cannot listen on {host} port {port}: {cause}. Set --host or --port."
        ) from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_MS)
    return listener


async def _serve(models: list[Settings], listener: socket.socket) -> None:
    settings = models[0]
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    scheme = "https" if settings.ssl_certfile else "http"
    service = Service(models, f"{scheme}://{host}:{listener.getsockname()[1]}")
    stop = asyncio.Event()
    failures: list[BaseException] = []

    def on_supervisor_end(running: asyncio.Task[None]) -> None:
        if not running.cancelled() and (error := running.exception()):
            failures.append(error)
        server.should_exit = True

    async def drain_when_told() -> None:
        await stop.wait()
        await service.drain()
        server.should_exit = True

    def on_signal(number: signal.Signals) -> None:
        if not stop.is_set():
            log.info("Stopping on %s", number.name)
            stop.set()
        elif number != signal.SIGHUP:  # which a closing terminal sends twice
            service.hurry.set()

    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as nohup has it
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    config = uvicorn.Config(
        create_app(service, on_supervisor_end),
        http=functools.partial(Connection, RequestMemory(), service.refusals),  # type: ignore[arg-type]
        ws="none",
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=4096,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_FLUSH_S,
    )
    server = _Server(config)
    draining = asyncio.create_task(drain_when_told())
    await server.serve([listener])
    draining.cancel()
    if failures and not stop.is_set():
        raise failures[0]


def serve(models: list[Settings]) -> None:
    check_certificate(models[0].ssl_certfile, models[0].ssl_keyfile)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # the usual 1,024 would refuse connections before a 429
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(_GIL_TURN_S)
    gc.freeze()  # or each full collection would hold the loop up to walk the libraries' objects
    uvloop.run(_serve(models, _listen(models[0].host, models[0].port)))
