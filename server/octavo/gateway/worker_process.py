"""One run of the worker, as the gateway sees it."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator

import psutil

from octavo.config.settings import Settings
from octavo.protocol import messages
from octavo.protocol.messages import Command, Event

_REAP_POLL_S = 0.02


class WorkerProcess:
    def __init__(
        self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pid, self._reader, self._writer = pid, reader, writer

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(messages.frame(command))

    async def events(self) -> AsyncIterator[Event]:
        """Until the process ends."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await self._reader.readexactly(messages.HEADER.size)
                body = await self._reader.readexactly(*messages.HEADER.unpack(header))
                yield messages.EVENTS.decode(body)

    def kill(self) -> None:
        """With all its children."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


@contextlib.asynccontextmanager
async def worker_process(*models: Settings) -> AsyncIterator[WorkerProcess]:
    """On leaving, the worker and its children are gone, so that their memory or card is free.

    Given several models, it only plans."""
    ours, theirs = socket.socketpair()
    with theirs:
        # In a session of its own, Ctrl-C does not reach it, and its children can be found.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "octavo.worker", str(theirs.fileno())),
            stdin=asyncio.subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    reader, writer = await asyncio.open_unix_connection(sock=ours)
    worker = WorkerProcess(process.pid, reader, writer)
    try:
        assert process.stdin
        process.stdin.write(pickle.dumps(list(models)))
        process.stdin.close()
        yield worker
    finally:
        worker.kill()
        writer.close()
        await process.wait()
        while await asyncio.to_thread(processes_in, process.pid):
            await asyncio.sleep(_REAP_POLL_S)


def processes_in(group: int) -> list[psutil.Process]:
    """Those of a worker's group that still run."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
