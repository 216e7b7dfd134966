"""Prepare and run random weights in a large model's shape: peak memory, and share of bandwidth.

    large_model.py FOLDER [--shape llama-8b] [--layers N] [--prepare-only]

FOLDER keeps the checkpoint and the cache for another run. They take three bytes for each weight.
"""

import argparse
import asyncio
import contextlib
import math
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import psutil
from load import complete
from random_model import SHAPES, config_of, tensor_shapes, write_checkpoint
from servers import octavo_command, running
from transformers import PreTrainedConfig

from octavo.config.host import inspect_host
from octavo.simd.memory import allocate
from octavo.simd.vector import load, splat, total


def active_weights(config: PreTrainedConfig) -> int:
    """That one token is multiplied by."""
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0)
    shapes = tensor_shapes(config).items()
    return config.vocab_size * config.hidden_size + sum(
        math.prod(shape) * config.num_experts_per_tok // experts
        if ".experts." in name
        else math.prod(shape)
        for name, shape in shapes
        if ".layers." in name
    )


def prepare(model: Path, flag: str) -> None:
    start, peak = time.monotonic(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "octavo", "prepare", model, flag], stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            infos = [member.memory_info() for member in (process, *process.children(True))]
            peak = max(peak, sum(info.rss - info.shared for info in infos))
        time.sleep(0.05)
    print(f"Prepared in {time.monotonic() - start:.0f} s, peaking at {peak / 1e9:.2f} GB anonymous")


@numba.njit(nogil=True)
def _read(streams: np.ndarray) -> float:
    sums, start = splat(0), np.int64(streams.ctypes.data)
    for offset in range(0, streams.strides[0], 256):
        for stream in range(len(streams)):
            sums += load(start + stream * streams.strides[0] + offset)
    return total(sums)


def read_rates(memory: np.ndarray) -> dict[int, float]:
    """Bytes a second, when each core reads its row of `memory` as one stream or as several."""
    rates = {}
    with ThreadPoolExecutor(len(memory)) as pool:
        for streams in 1, 2, 4:
            start = time.perf_counter()
            list(pool.map(_read, memory.reshape(len(memory), streams, -1)))
            rates[streams] = memory.nbytes / (time.perf_counter() - start)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--prepare-only", action="store_true")
    args = parser.parse_args()
    config = config_of(args.shape, args.layers)
    model = args.folder / f"{args.shape}-{config.num_hidden_layers}"
    flag = f"--cache-dir={args.folder / 'cache'}"
    if not (model / "config.json").exists():
        write_checkpoint(model, config)
    prepare(model, flag)
    if args.prepare_only:
        return
    cores = inspect_host().cores
    memory = allocate((cores, 2**30 // cores // 256 * 256), np.float32)
    memory[:] = 1
    read_rates(memory)
    with running(octavo_command(str(model), f"{flag} --speculation none")) as (port, _):
        shares, tokens = [], max(12, 40_000_000_000 // active_weights(config))
        for _ in range(7):
            # By difference, which leaves out the prompt.
            one, more = (
                asyncio.run(complete(port, str(model), "Once", n)) for n in (1, 1 + tokens)
            )
            rate = tokens * active_weights(config) / (more.total_s - one.total_s)
            limits = read_rates(memory)
            shares.append(rate / max(limits.values()))
            listed = ", ".join(f"{limit / 1e9:.1f} with {n}" for n, limit in limits.items())
            print(f"Decoding reads {rate / 1e9:.1f} GB/s; plain reads, by streams a core: {listed}")
    print(f"Median share of the best plain read: {statistics.median(shares):.0%}")


if __name__ == "__main__":
    main()
