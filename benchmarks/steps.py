"""Batches for timing an executor by itself."""

import numpy as np

from octavo.backends.cpu.layer_runner import plan_in_place
from octavo.engine.interfaces import Batch, Chunk, Executor


def batch_of(executor: Executor, sequences: int, size: int, start: int, end: int = 0) -> Batch:
    """`size` random tokens of each sequence, from `start` on. Each has blocks up to `end`."""
    random, groups = np.random.default_rng(start), len(executor.cache_groups)
    paged = groups * (max(end, start + size) // 1024 + 1) * 1024 // executor.block_tokens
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
