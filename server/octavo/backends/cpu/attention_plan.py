"""Cuts a step's attention into tasks: enough for every thread, and no more, since each costs."""

from itertools import pairwise

import numpy as np

from octavo.backends.cpu.architecture import Architecture
from octavo.backends.cpu.kernels.attention import BAND_ROWS
from octavo.backends.cpu.kernels.layout import (
    ATTENTION_ROWS,
    ATTENTION_RUN,
    SEGMENT_TOKENS,
    Records,
)
from octavo.engine.interfaces import Batch
from octavo.simd.vector import LANES

_TASKS_PER_THREAD = 4
_MOST_TALLIES = 1024  # segments of one step that can be tasks by themselves


class AttentionPlanner:
    most_tallies = _MOST_TALLIES

    def __init__(self, arch: Architecture, threads: int) -> None:
        self._per_kv = arch.queries_per_kv
        self._runs_wanted = _TASKS_PER_THREAD * threads / arch.kv_heads if threads > 1 else 1
        self.split_rows = max(2 * BAND_ROWS, self._per_kv)  # runs shrink to this before they split

    def plan(self, batch: Batch) -> tuple[Records, int]:
        """The runs, costliest first so that the threads end together, and the tallies they use."""
        positions, per_kv = batch.positions.tolist(), self._per_kv
        fair_rows = int(len(positions) * per_kv / self._runs_wanted)
        most = max(1, min(ATTENTION_ROWS, max(fair_rows, self.split_rows)) // per_kv)
        spans = [
            (first, min(most, end - first))
            for start, end in pairwise(batch.token_starts.tolist())
            for first in range(start, end, most)
        ]
        costs = {span: (span[1] + 1) * (positions[span[0]] + LANES) for span in spans}
        fair_cost = sum(costs.values()) / self._runs_wanted
        runs, tallies = [], 0
        for first, tokens in sorted(spans, key=costs.__getitem__, reverse=True):
            segments = (positions[first] + tokens - 1) // SEGMENT_TOKENS + 1
            fits = tokens * per_kv <= self.split_rows and tallies + segments <= _MOST_TALLIES
            if segments > 1 and fits and costs[first, tokens] > fair_cost:
                runs += [(first, tokens, segments, n, tallies + n) for n in range(segments)]
                tallies += segments
            else:
                runs.append((first, tokens, segments, -1, -1))
        return np.array(runs, ATTENTION_RUN), tallies
