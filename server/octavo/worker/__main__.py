"""The worker: reads its settings from standard input, then talks over the socket it was given."""

import contextlib
import faulthandler
import gc
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from collections.abc import Iterator

import msgspec

from octavo.backends.budget import share_memory
from octavo.backends.choice import choose_backend
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import configure_logging, logged_model
from octavo.engine.interfaces import Engine
from octavo.protocol import messages
from octavo.protocol.messages import (
    Abort,
    Command,
    Delta,
    Event,
    Failed,
    Planned,
    PoolingRequest,
    Ready,
    Report,
    Request,
    Stats,
    Stop,
)

log = logging.getLogger("octavo.worker")

_IDLE_CHECK_S = 1  # an engine with processes of its own can fail while it has no requests


class _Unreadable(msgspec.Struct):
    """What is left of a request whose fields have the wrong types."""

    id: int


class Link:
    """The connection to the gateway. When that goes, so does this process and all its children."""

    def __init__(self, connection: socket.socket) -> None:
        self.commands: queue.SimpleQueue[Command | _Unreadable] = queue.SimpleQueue()
        self.may_die = threading.Event()  # clear while there is an engine to shut down
        self.may_die.set()
        self._connection = connection
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, event: Event) -> None:
        with contextlib.suppress(ConnectionError):  # the listener deals with that
            self._connection.sendall(messages.frame(event))

    def _listen(self) -> None:
        try:
            for body in self._bodies():
                try:
                    self.commands.put(messages.COMMANDS.decode(body))
                except msgspec.ValidationError as error:
                    log.error("The worker cannot read a request: %s", error)
                    self.commands.put(msgspec.msgpack.decode(body, type=_Unreadable))
        except Exception:
            log.exception("The worker cannot hear the gateway")
        self.commands.put(Stop())
        self.may_die.wait(messages.SHUTDOWN_TIMEOUT_S)
        _end_process_group()

    def _bodies(self) -> Iterator[bytes]:
        """Until the stream ends, at any point of a message."""
        stream = self._connection.makefile("rb")
        with contextlib.suppress(ConnectionError):
            while len(header := stream.read(messages.HEADER.size)) == messages.HEADER.size:
                (size,) = messages.HEADER.unpack(header)
                if len(body := stream.read(size)) == size:
                    yield body


def _end_process_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(engine: Engine, link: Link) -> None:
    gauges = Stats()

    def refuse(request_id: int) -> None:
        message = "The worker cannot take this request. The server's log has the cause."
        link.send(Report([Delta(request_id, finish_reason="error", error=message)], gauges))

    while True:
        is_owed = False  # an abort may end all work, and the gauges must show that
        with contextlib.suppress(queue.Empty):
            wait_s = 0 if engine.has_work() else _IDLE_CHECK_S
            while True:
                match link.commands.get(timeout=wait_s):
                    case Request() | PoolingRequest() as request:
                        if not _add(engine, request):
                            refuse(request.id)
                    case _Unreadable(id=request_id):
                        refuse(request_id)
                    case Abort(id=request_id):
                        engine.abort(request_id)
                    case Stop():
                        return
                wait_s, is_owed = 0, True
        if (is_owed or engine.has_work()) and (report := engine.step()):
            link.send(report)
            gauges = Stats(report.stats.running, report.stats.waiting, report.stats.cache_usage)


def _add(engine: Engine, request: Request | PoolingRequest) -> bool:
    try:
        engine.add(request)
    except Exception:
        log.exception("The engine cannot take a request")
        engine.abort(request.id)
        return False
    return True


def run(settings: Settings, link: Link) -> None:
    try:
        backend = choose_backend(settings)
        for subject, reason in backend.plan.reasons.items():
            log.info("%s: %s", subject, reason)
        engine = backend.start()
    except OctavoError as error:
        link.send(Failed(str(error)))
        return
    link.may_die.clear()
    try:
        gc.freeze()  # what start-up made need not be searched again mid-step
        plan, folder = backend.plan, str(backend.model.description_dir)
        formats = plan.weights, plan.kv_cache_dtype
        facts = folder, engine.capacity, backend.name, *formats, backend.stall_timeout
        pooling = backend.model.description.pooling
        link.send(Ready(*facts, pickle.dumps(settings), pooling.task if pooling else "generate"))
        serve(engine, link)
    except BaseException:  # logged now, since shutting a broken engine down may hang
        log.exception("The engine failed")
    finally:
        engine.shutdown()
        log.info("The executor has shut down")


def plan(models: list[Settings], link: Link) -> None:
    try:
        link.send(Planned(pickle.dumps(share_memory(models, may_download=True))))
    except OctavoError as error:
        link.send(Failed(str(error)))


def main() -> None:
    for number in signal.SIGTERM, signal.SIGINT:  # the gateway says when to stop
        signal.signal(number, lambda *_: None)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    settings, *others = models = pickle.load(sys.stdin.buffer)
    configure_logging(settings.log_format, settings.log_level)
    faulthandler.enable()  # names a native crash, and where it happened
    try:
        if others:
            plan(models, Link(connection))
        else:
            logged_model.set(settings.log_label)
            run(settings, Link(connection))
    except BaseException:  # a panic in a Rust library is no `Exception`
        log.exception("The worker failed")
    _end_process_group()


if __name__ == "__main__":
    main()
