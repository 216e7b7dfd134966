"""Checks that a hostile request hurts nobody else.

    with undisturbed(server):
        assert server.chat(tools=[enormous]).status_code == 400

The bystanders run in a process of their own, so that the test's own work does not delay them.
"""

import contextlib
import http.client
import json
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

PROBE_S = 0.25
_STREAM = {"prompt": "Once", "max_tokens": 32, "ignore_eos": True, "stream": True}


@contextlib.contextmanager
def undisturbed(server, *, spare_mib=512, timeout_s=60, stream_s=3):
    """Fails unless, throughout the block, /livez answers within 250 ms and another user's short
    streams each finish within `stream_s`. The gateway and the worker may each take `spare_mib`
    more memory, and must both survive. The server is killed after `timeout_s`."""
    gateway = psutil.Process(server.process.pid)
    processes = [gateway, server.worker]
    key = server.http.headers.get("authorization", "")
    command = [sys.executable, __file__, str(server.port), key, *(str(p.pid) for p in processes)]
    deadline = threading.Timer(timeout_s, server.process.kill)
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bystanders,
        contextlib.ExitStack() as undo,
    ):
        undo.callback(bystanders.kill)
        assert bystanders.stdout.readline() == b"ready\n", server.log
        for process in processes:
            undo.enter_context(_memory_cap(process, spare_mib << 20))
        deadline.start()
        undo.callback(deadline.cancel)
        try:
            yield
            report, _ = bystanders.communicate()
        finally:
            assert not deadline.finished.is_set(), f"Still at it after {timeout_s} s"
    assert bystanders.returncode == 0, f"A bystander's request failed\n{server.log}"
    assert all(process.is_running() for process in processes), server.log
    slowest_probe_s, slowest_stream_s = json.loads(report)
    assert slowest_probe_s < PROBE_S, f"/livez took {slowest_probe_s:.2f} s"
    assert slowest_stream_s < stream_s, f"Another user's stream took {slowest_stream_s:.2f} s"


@contextlib.contextmanager
def _memory_cap(process, spare_bytes):
    before = process.rlimit(resource.RLIMIT_DATA)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + spare_bytes, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(resource.RLIMIT_DATA, before)


def _waits_for_a_core(pids):
    """How long each thread has been ready to run while the machine ran something else."""
    waits = {}
    for pid in pids:
        for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):  # the thread has ended
                waits[path] = int(path.read_text().split()[1]) / 1e9
    return waits


def _slowest(ask, pids, stop):
    """Asks until told to stop. Time spent waiting for a core is the machine's fault and not the
    server's, so it is left out."""
    slowest_s = 0
    while True:
        is_last = stop.wait(0.01)
        before, started = _waits_for_a_core(pids), time.monotonic()
        ask()
        took_s, after = time.monotonic() - started, _waits_for_a_core(pids)
        waited_s = sum(wait - before.get(thread, 0) for thread, wait in after.items())
        slowest_s = max(slowest_s, took_s - waited_s)
        if is_last:
            return slowest_s


def _stand_by(port, key, gateway, worker):
    def fetch(*request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port))) as connection:
            connection.request(*request)
            return connection.getresponse().read()

    def probe():
        assert b"alive" in fetch("GET", "/livez")

    def stream():
        headers = {"content-type": "application/json", "authorization": key}
        reply = fetch("POST", "/v1/completions", json.dumps(_STREAM), headers)
        assert reply.endswith(b"[DONE]\n\n"), reply

    stream()
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        probes = pool.submit(_slowest, probe, ["self", gateway], stop)
        streams = pool.submit(_slowest, stream, ["self", gateway, worker], stop)
        print("ready", flush=True)
        sys.stdin.read()
        stop.set()
        print(json.dumps([probes.result(), streams.result()]))


if __name__ == "__main__":
    _stand_by(*sys.argv[1:])
