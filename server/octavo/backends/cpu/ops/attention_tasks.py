"""Cuts a step's attention into tasks: enough for every thread, and no more, since each costs."""

from itertools import pairwise

import numpy as np

from octavo.backends.cpu.program import Program
from octavo.engine.interfaces import Batch
from octavo.simd.structs import Struct
from octavo.simd.vector import LANES

SEGMENT_TOKENS = 512  # of the cache: the least that a task can be given
MOST_SLOTS = 1024  # segments of one step that can be tasks by themselves
_TASK_QUERIES = 96  # unless one token has more
_SPLIT_QUERIES = 24  # a piece shrinks to this before its segments are split
_TASKS_PER_THREAD = 4


class Piece(Struct):
    """Some tokens of one sequence against some of its segments. With a KV head, that is a task."""

    first_row: int
    tokens: int
    segments: int  # up to the last token
    # Where segments are separate tasks: which this is, and the slot for its result. Else -1.
    segment: int
    slot: int


class Pieces:
    def __init__(self, program: Program, kv_heads: int, queries_per_kv: int) -> None:
        self.table = np.zeros(program.max_rows + MOST_SLOTS, Piece.dtype)
        self.count = np.zeros(1, np.int32)
        self.most_queries = max(_TASK_QUERIES, queries_per_kv)
        self.split_queries = max(_SPLIT_QUERIES, queries_per_kv)
        self._per_kv, threads = queries_per_kv, program.threads
        self._wanted = _TASKS_PER_THREAD * threads / kv_heads if threads > 1 else 1

    def feed(self, batch: Batch) -> None:
        """Costliest first, so that the threads end together."""
        positions, per_kv = batch.positions.tolist(), self._per_kv
        fair_queries = int(len(positions) * per_kv / self._wanted)
        most = min(self.most_queries, max(fair_queries, self.split_queries)) // per_kv
        spans = [
            (first, min(most, end - first))
            for start, end in pairwise(batch.token_starts.tolist())
            for first in range(start, end, most)
        ]
        costs = {span: (span[1] + 1) * (positions[span[0]] + LANES) for span in spans}
        fair_cost = sum(costs.values()) / self._wanted
        pieces, slots = [], 0
        for first, tokens in sorted(spans, key=costs.__getitem__, reverse=True):
            segments = (positions[first] + tokens - 1) // SEGMENT_TOKENS + 1
            fits = tokens * per_kv <= self.split_queries and slots + segments <= MOST_SLOTS
            if segments > 1 and fits and costs[first, tokens] > fair_cost:
                pieces += [(first, tokens, segments, n, slots + n) for n in range(segments)]
                slots += segments
            else:
                pieces.append((first, tokens, segments, -1, -1))
        self.table[: len(pieces)], self.count[0] = pieces, len(pieces)
