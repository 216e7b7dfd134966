"""What steps cost, learned from those that have run, and so how large the next may be."""

import math
from dataclasses import dataclass

from octavo.engine.interfaces import Chunk
from octavo.engine.sequence import Sequence

_COMPUTE_BOUND_ROWS = 24  # a dense model's step this large shows what one more row costs
_PAUSE_S = 0.16  # between a stream's tokens during a prefill; with room for a bad estimate
_LEAST_PASSES = 4  # a step that lasts fewer passes over the weights wastes arithmetic
_TILE_ROWS = 4


@dataclass(frozen=True)
class WeightReads:
    """How much of the weights a step reads. With experts, more rows read more."""

    dense_bytes: int = 1
    expert_bytes: int = 0
    active_share: float = 1  # of the experts, for one row

    @property
    def total_bytes(self) -> int:
        return self.dense_bytes + self.expert_bytes

    def passes(self, rows: float) -> float:
        """As a multiple of one row's, if rows choose their experts independently."""
        read = self.dense_bytes + self.expert_bytes * (1 - (1 - self.active_share) ** rows)
        return float(read / (self.dense_bytes + self.expert_bytes * self.active_share))


class StepClock:
    def __init__(self, hidden_size: int, reads: WeightReads | None = None) -> None:
        self.reads = reads or WeightReads()
        self.row_s = math.inf  # for a row at the start of a sequence, when arithmetic is the limit
        self.pass_s = math.inf  # the quickest step, which memory limits
        self.has_timed_rows = False  # until then, `row_s` is only a bound
        self._hidden_size, self._most_passes = hidden_size, self.reads.passes(math.inf)
        self._compute_bound_rows = int(_COMPUTE_BOUND_ROWS * self._most_passes)

    def attention(self, position: int) -> float:
        """Roughly what a row's attention costs, against its matrices."""
        return position / (3 * self._hidden_size)

    def work(self, rows: int, position: int) -> float:
        """In rows at the start of a sequence. Reading the cache costs about one row's attention."""
        return rows + (rows + 1) * self.attention(position)

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        self.pass_s = min(self.pass_s, seconds)
        row_s = seconds / sum(self.work(len(chunk.token_ids), chunk.past) for chunk in chunks)
        if sum(len(chunk.token_ids) for chunk in chunks) >= self._compute_bound_rows:
            self.row_s, self.has_timed_rows = row_s, True
        self.row_s = min(self.row_s, row_s)

    def budget(self, running: list[Sequence], most: int) -> int:
        """Tokens for the next step, so that prefills do not hold up streams."""
        streams = [s for s in running if s.uncomputed == 1 and s.generated]
        prefills = [s for s in running if s.uncomputed > 1]
        if not streams or not prefills or math.isinf(self.row_s):
            return most
        step = max(_PAUSE_S, _LEAST_PASSES * self._most_passes * self.pass_s) / self.row_s
        decoding = sum(self.work(1, s.computed) for s in streams)
        deepest = max(s.computed for s in prefills)
        # However busy the streams are, prefills get half of the time.
        rows = max(step - decoding, decoding) / (1 + self.attention(deepest))
        rows = len(streams) + max(int(rows), self._compute_bound_rows)
        return min(most, rows // _TILE_ROWS * _TILE_ROWS)
