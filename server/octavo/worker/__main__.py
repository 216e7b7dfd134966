"""The worker: reads its settings from standard input, then talks over the socket it was given."""

import contextlib
import gc
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading

from octavo.backends.choice import choose_backend
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import configure_logging
from octavo.engine.interfaces import Engine
from octavo.protocol import messages
from octavo.protocol.messages import Abort, Command, Event, Failed, Ready, Request, Stop

log = logging.getLogger("octavo.worker")

_IDLE_CHECK_S = 1  # an engine with processes of its own can fail while it has no requests


class Link:
    """The connection to the gateway. When that goes, so does this process and all its children."""

    def __init__(self, connection: socket.socket) -> None:
        self.commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self.may_die = threading.Event()  # clear while there is an engine to shut down
        self.may_die.set()
        self._connection = connection
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, event: Event) -> None:
        with contextlib.suppress(ConnectionError):  # the listener deals with that
            self._connection.sendall(messages.frame(event))

    def _listen(self) -> None:
        stream = self._connection.makefile("rb")
        with contextlib.suppress(Exception):  # the end of the stream, at any point of a message
            while True:
                (size,) = messages.HEADER.unpack(stream.read(messages.HEADER.size))
                self.commands.put(messages.COMMANDS.decode(stream.read(size)))
        self.commands.put(Stop())
        self.may_die.wait(messages.SHUTDOWN_TIMEOUT_S)
        _end_process_group()


def _end_process_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(engine: Engine, link: Link) -> None:
    while True:
        is_owed = False  # an abort may end all work, and the gauges must show that
        with contextlib.suppress(queue.Empty):
            wait_s = 0 if engine.has_work() else _IDLE_CHECK_S
            while True:
                match link.commands.get(timeout=wait_s):
                    case Request() as request:
                        engine.add(request)
                    case Abort(id=request_id):
                        engine.abort(request_id)
                    case Stop():
                        return
                wait_s, is_owed = 0, True
        if (is_owed or engine.has_work()) and (report := engine.step()):
            link.send(report)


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
        link.send(Ready(folder, engine.capacity, backend.name, *formats, backend.stall_timeout))
        serve(engine, link)
    finally:
        engine.shutdown()
        log.info("The executor has shut down")


def main() -> None:
    for number in signal.SIGTERM, signal.SIGINT:  # the gateway says when to stop
        signal.signal(number, lambda *_: None)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    settings = pickle.load(sys.stdin.buffer)
    configure_logging(settings.log_format)
    try:
        run(settings, Link(connection))
    except Exception:
        log.exception("The worker failed")
    _end_process_group()


if __name__ == "__main__":
    main()
