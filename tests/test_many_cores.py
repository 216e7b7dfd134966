"""More threads than this machine has cores, and hosts that are laid out unlike it."""

import gc
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import threadpoolctl

from octavo.backends.plan import Footprint, plan_resources
from octavo.config.host import inspect_host
from octavo.config.settings import Settings
from support.executors import logits_of
from support.models import TOKENS

_POLICY = """
import pathlib
from octavo.backends.cpu.numa import interleave_memory
interleave_memory([0, 1])  # Linux leaves out a node that is not there
print(pathlib.Path("/proc/self/numa_maps").read_text())
"""


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5"])
def test_96_threads_give_the_bits_of_one(family, tiny, backend_for):
    results = []
    for threads, chunk in (1, 50), (96, 1), (96, 37):
        executor = backend_for(tiny(family), threads=threads).executor
        results.append(logits_of(executor, TOKENS[:40], chunk))
        executor.shutdown()
    assert all(np.array_equal(results[0], other) for other in results[1:])


def test_helpers_outlive_a_signal_and_go_with_their_executor(tiny, backend_for):
    backend_for(tiny()).executor.shutdown()
    gc.collect()
    threads, files = set(threading.enumerate()), psutil.Process().num_fds()
    executor = backend_for(tiny(), threads=7).executor
    expected, helpers = logits_of(executor, TOKENS), set(threading.enumerate()) - threads
    assert len(helpers) == 6
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        for helper in helpers:
            signal.pthread_kill(helper.ident, signal.SIGUSR1)
        for helper in helpers:
            helper.join(0.05)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert all(helper.is_alive() for helper in helpers)
    assert np.array_equal(logits_of(executor, TOKENS), expected)
    del executor
    gc.collect()
    assert not any(helper.is_alive() for helper in helpers)
    assert psutil.Process().num_fds() <= files


@pytest.fixture
def host_with(tmp_path, monkeypatch):
    def inspect(allowed, files):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        for name, content in files.items():
            (file := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")
        return inspect_host(tmp_path)

    return inspect


@pytest.mark.parametrize(
    ("allowed", "cores", "kind"),
    [
        (range(24), 8, "performance"),
        (range(12, 20), 2, "performance"),
        (range(16, 24), 8, "physical"),
    ],
)
def test_a_hybrid_desktop_counts_its_performance_cores(host_with, allowed, cores, kind):
    siblings = {cpu: f"{cpu & ~1}-{cpu | 1}" if cpu < 16 else cpu for cpu in range(24)}
    files = {f"system/cpu/cpu{n}/topology/thread_siblings_list": x for n, x in siblings.items()}
    host = host_with(allowed, files | {"cpu_core/cpus": "0-15"})
    assert (host.cores, host.cores_reason.split()[0]) == (cores, kind)


@pytest.mark.parametrize(
    ("allowed", "nodes", "words"),
    [([0, 4], (0, 1), "2 NUMA nodes: a replica"), ([12], (1,), "1 NUMA node)")],
)
def test_only_numa_nodes_with_allowed_cores_count(host_with, allowed, nodes, words):
    lists = ["0-3,8-11", "4-7,12", ""]
    host = host_with(allowed, {f"system/node/node{n}/cpulist": x for n, x in enumerate(lists)})
    sizes = Footprint(weight_bytes=1, token_bytes=1, block_tokens=16)
    reasons = plan_resources(Settings(model="a"), host, sizes, threads=2, context_tokens=64).reasons
    assert (host.numa_nodes, host.own_nodes) == (3, nodes)
    assert words in reasons["Threads"]


def test_memory_is_interleaved_or_the_log_says_why_not():
    done = subprocess.run([sys.executable, "-c", _POLICY], capture_output=True, text=True)
    assert ("interleave:0" in done.stdout) != ("Cannot spread the weights" in done.stderr)


def test_no_thread_of_blas_competes_with_the_kernels(tiny, backend_for):
    """Looking tokens up in a table of codes takes a matrix product."""
    backend_for(tiny()).executor.shutdown()  # preparing has a limit of its own
    with threadpoolctl.threadpool_limits(2, "blas"):
        backend_for(tiny()).executor.shutdown()
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    assert {pool["num_threads"] for pool in pools} == {1}
