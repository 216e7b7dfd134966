"""Batches for timing an executor by itself."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

from octavo.backends.choice import choose_backend
from octavo.backends.cpu.layer_runner import plan_in_place
from octavo.config.settings import Settings
from octavo.engine.interfaces import Batch, Chunk, Executor

STEPS = {  # sequences, tokens of each, and the position
    "1 user at 300": (1, 1, 300),
    "16 users at 300": (16, 1, 300),
    "192 prompt tokens at 1,024": (1, 192, 1024),
}


def model_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    return parser


def load_executor(args: argparse.Namespace, threads: int | None) -> Executor:
    settings = Settings(model=args.model, backend="cpu", weights=args.weights, threads=threads)
    return choose_backend(settings).load().executor


def batch_of(executor: Executor, sequences: int, size: int, start: int, seed: int) -> Batch:
    """`size` random tokens of each sequence, from `start` on."""
    random, groups = np.random.default_rng(seed), len(executor.cache_groups)
    paged = groups * ((start + size) // 1024 + 1) * 1024 // executor.block_tokens
    stride, chunks = paged + executor.recurrent.most_blocks, []
    if sequences * stride > executor.block_count:
        raise SystemExit("The cache is too small for this step.")
    for first in range(0, sequences * stride, stride):
        table = first + np.arange(paged).reshape(groups, -1)
        states = plan_in_place(executor.recurrent, first + paged, start, start + size)
        chunks.append(
            Chunk(random.integers(256, size=size).tolist(), start, table, [size - 1], states)
        )
    return Batch.of(chunks, executor.block_tokens)


def batches_for(executor: Executor, sequences: int, size: int, start: int) -> list[Batch]:
    """Several, since a decoding step's cost depends on its place in a block, and on its experts."""
    starts = range(start, start + executor.block_tokens) if size == 1 else [start] * 4
    batches = [batch_of(executor, sequences, size, at, seed) for seed, at in enumerate(starts)]
    used = batches[0].block_ids.max() + executor.recurrent.most_blocks
    executor._blocks[: used + 1] = 0  # unwritten memory is all one page, which stays in cache
    return batches


def mean_ms(run: Callable[[Batch], object], batches: list[Batch]) -> float:
    """The better of two passes, of which the first also warms up."""

    def ms(batch: Batch) -> float:
        started = time.perf_counter()
        run(batch)
        return 1e3 * (time.perf_counter() - started)

    return min(statistics.mean(map(ms, batches)) for _ in range(2))
