"""Predict a step's time on more cores than this machine has, op by op.

    critical_path.py MODEL [--weights FORMAT] [--threads 8 32 96] [--depth LAYERS]

The step is planned for so many threads, and one thread runs and times every task. Each task then
goes to whichever imagined thread is free first. Memory is taken never to bind. With `--depth`, a
model of a few layers stands for one with that many.
"""

import heapq
import time
from collections import Counter

import numpy as np
from numba import types
from numba.core import cgutils
from steps import STEPS, batches_for, load_executor, mean_ms, model_parser

from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.runner import Table
from octavo.config.host import inspect_host
from octavo.simd.amx import claim_tiles, release_tiles
from octavo.simd.compiler import entry
from octavo.simd.linker import Kernels, call_entry
from octavo.simd.llvm import I32, I64, call, primitive
from octavo.simd.structs import Floats, Integers
from octavo.simd.target import TARGET

HANDOVER_MS = 0.003  # between ops: counters and fresh inputs cross between cores
WAKING_MS = 0.1  # at the start of a step
HEAD_OPS = 2


@primitive(types.int64)
def nanoseconds(b):
    room = cgutils.alloca_once(b, I64, 2)
    call(b, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), room)
    return b.add(b.mul(b.load(room), I64(10**9)), b.load(b.gep(room, [I64(1)])))


@entry
def time_tasks(table: Table, step: Step, counts: Integers, ms: Floats) -> None:
    """`ms` gets each op's plan, and then each of its tasks."""
    claim_tiles()
    place, before = 0, nanoseconds()
    for index in range(table.length):
        op = table.ops[index]
        counts[index] = call_entry(op.plan, op.plan_arguments, step)
        for task in range(-1, counts[index]):
            if task >= 0:
                call_entry(op.run, op.run_arguments, step, 0, task)
            now = nanoseconds()
            ms[place], place, before = (now - before) / 1e6, place + 1, now
    release_tiles()


def op_ms(plan: float, tasks: list[float], threads: int) -> float:
    free_at = [0.0] * threads
    for task in tasks:
        heapq.heapreplace(free_at, free_at[0] + task)
    return plan + max(free_at) + HANDOVER_MS * (threads > 1 and len(tasks) > 1)


def predict(executor, batches, timer, repeats: float) -> Counter:
    """Milliseconds of the critical path, by kind of op."""
    ops, workspace = executor._model._program._ops, executor._workspace
    counts, ms = np.zeros(len(ops), np.int32), np.zeros(1 << 20, np.float32)
    passes, outside = [], []
    workspace.team.run = lambda *given: timer(*given, counts.ctypes.data, ms.ctypes.data)
    for batch in batches:
        started = time.perf_counter()
        executor.forward(batch)
        seconds = time.perf_counter() - started
        *timed, _ = np.split(ms, ends := np.cumsum(counts + 1))
        outside.append(1e3 * seconds - ms[: ends[-1]].sum())
        passes.append([op_ms(own[0], own[1:].tolist(), workspace.threads) for own in timed])
    del workspace.team.run
    path = Counter(Python=np.median(outside) + WAKING_MS * (workspace.threads > 1))
    # One interrupted task would hold up all the imagined threads, so take a quiet pass's time.
    for index, own in enumerate(np.quantile(passes, 0.25, axis=0)):
        if index < len(ops) - HEAD_OPS:
            path[ops[index][1][0].function.__name__] += own * repeats
        else:
            path["head"] += own
    return path


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[8, 32, 96])
    parser.add_argument("--depth", type=int)
    args, cores = parser.parse_args(), inspect_host().cores
    timer = Kernels(TARGET, {time_tasks.name: time_tasks.compile()}).bind(time_tasks)
    for name in list(STEPS)[:2]:
        paths, measured = {}, {}
        for threads in 1, *args.threads:
            executor = load_executor(args, threads)
            batches, layers = batches_for(executor, *STEPS[name]), len(executor._weights.stages) - 1
            paths[threads] = predict(executor, batches, timer, (args.depth or layers) / layers)
            if threads <= cores and not args.depth:
                measured[threads] = f"{mean_ms(executor.forward, batches):.2f}"
            executor.shutdown()
        whole = {threads: path.total() for threads, path in paths.items()}
        rows = {kind: [f"{path[kind]:.2f}" for path in paths.values()] for kind in paths[1]}
        rows["Predicted"] = [f"{ms:.2f}" for ms in whole.values()]
        rows["Efficiency"] = [f"{whole[1] / ms / threads:.0%}" for threads, ms in whole.items()]
        rows["Measured"] = [measured.get(threads, "") for threads in paths]
        print(f"\n| {name}, ms |", " | ".join(map(str, paths)), "|")
        for label, cells in rows.items():
            print(f"| {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
