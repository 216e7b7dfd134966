"""Tells a slow start from one that hangs, by what the worker's processes are seen to do."""

import asyncio
import contextlib
import time
from pathlib import Path

import psutil

from octavo.config.settings import Settings
from octavo.gateway.worker_process import processes_in

_LOOKS_PER_TIMEOUT = 10
# Less than this in each second is what idle threads do.
_LEAST_CPU_S = 0.01
_LEAST_BYTES = 2048


async def wait_for_failed_start(group: int, settings: Settings) -> str:
    """Returns only once the start has hung or run out of time, with the words for that."""
    interval_s = settings.start_stall_timeout / _LOOKS_PER_TIMEOUT
    before: dict[int, float] = {}
    idle_looks = 0
    try:
        async with asyncio.timeout(settings.start_timeout):
            while idle_looks < _LOOKS_PER_TIMEOUT:
                await asyncio.sleep(interval_s)
                after = await asyncio.to_thread(_work_done_s, group)
                gain_s = sum(work_s - before.get(pid, 0) for pid, work_s in after.items())
                if gain_s >= interval_s or await asyncio.to_thread(_awaits_replica, group):
                    idle_looks = 0
                else:
                    idle_looks += 1
                before = after
    except TimeoutError:
        return f"was not ready after {settings.start_timeout:g} s (--start-timeout)"
    return f"made no progress for {settings.start_stall_timeout:g} s (--start-stall-timeout)"


def _work_done_s(group: int) -> dict[int, float]:
    """For each process, how long its computing and its I/O so far would take at the least pace."""
    work_s = {}
    for process in processes_in(group):
        with contextlib.suppress(psutil.Error):
            cpu, moved = process.cpu_times(), 0
            if psutil.LINUX:  # macOS does not count a process's I/O
                io = process.io_counters()
                moved = io.read_chars + io.write_chars + io.read_bytes  # the last has mapped files
            work_s[process.pid] = (cpu.user + cpu.system) / _LEAST_CPU_S + moved / _LEAST_BYTES
    return work_s


def _awaits_replica(group: int) -> bool:
    """Replicas that share a cache take turns: one downloads or converts, and the others sleep."""
    from huggingface_hub.constants import HF_HUB_CACHE

    with contextlib.suppress(psutil.Error, OSError):
        worker = psutil.Process(group)
        # The replica whose turn it is has a child that converts.
        if not worker.children() and any(f.path.endswith(".lock") for f in worker.open_files()):
            return True
        downloads = Path(HF_HUB_CACHE).glob("*/blobs/*.incomplete")
        return any(path.stat().st_mtime > time.time() - 60 for path in downloads)
    return False
