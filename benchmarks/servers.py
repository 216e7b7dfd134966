"""Starts a server on loopback for the length of a benchmark, and talks to it."""

import contextlib
import http.client
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator

_START_TIMEOUT_S = 1800


def octavo_command(model: str | list[str], flags: str = "") -> str:
    command = [
        sys.executable,
        "-m",
        "octavo",
        "serve",
        *([model] if isinstance(model, str) else model),
    ]
    return f"{shlex.join(command)} --port {{port}} {flags}"


@contextlib.contextmanager
def running(command: str) -> Iterator[tuple[int, subprocess.Popen]]:
    """`command` has `{port}` where the port goes. Yields that port, and the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        arguments = shlex.split(command.replace("{port}", str(port)))
        process = subprocess.Popen(arguments, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _answers(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{command} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield port, process
        finally:
            process.terminate()
            process.wait()


def post(port: int, path: str, body: dict) -> http.client.HTTPResponse:
    url, headers = f"http://127.0.0.1:{port}{path}", {"Content-Type": "application/json"}
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))


def _answers(port: int) -> bool:
    """With several models, the list of them comes before all have loaded."""
    return _status(port, "/v1/models") == 200 and _status(port, "/health") != 503


def _status(port: int, path: str) -> int | None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status
        except OSError:
            return None
