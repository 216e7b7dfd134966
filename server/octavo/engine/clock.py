"""What steps cost, learned from those that have run, and so how large the next may be."""

import math

from octavo.engine.interfaces import Chunk
from octavo.engine.sequence import Sequence

_COMPUTE_BOUND_ROWS = 24  # a step this large shows what one more row costs
_PAUSE_S = 0.16  # between a stream's tokens while a prompt is read; with room for a bad guess
_LEAST_PASSES = 4  # a step that lasts fewer passes over the weights wastes arithmetic
_TILE_ROWS = 4


class StepClock:
    def __init__(self, hidden_size: int) -> None:
        self.row_s = math.inf  # for a row at the start of a sequence, when arithmetic is the limit
        self.pass_s = math.inf  # the quickest step, which memory limits
        self.has_timed_rows = False  # until then, `row_s` is only a bound
        self._hidden_size = hidden_size

    def attention(self, position: int) -> float:
        """Roughly what a row's attention costs, against its matrices."""
        return position / (3 * self._hidden_size)

    def work(self, rows: int, position: int) -> float:
        """In rows at the start of a sequence. Reading the cache costs about one row's attention."""
        return rows + (rows + 1) * self.attention(position)

    def record(self, runs: list[Chunk], seconds: float) -> None:
        self.pass_s = min(self.pass_s, seconds)
        row_s = seconds / sum(self.work(len(run.token_ids), run.past) for run in runs)
        if sum(len(run.token_ids) for run in runs) >= _COMPUTE_BOUND_ROWS:
            self.row_s, self.has_timed_rows = row_s, True
        self.row_s = min(self.row_s, row_s)

    def budget(self, running: list[Sequence], most: int) -> int:
        """Tokens for the next step, so that prompts do not hold up streams."""
        streams = [s for s in running if s.gap == 1 and s.generated]
        prompts = [s for s in running if s.gap > 1]
        if not streams or not prompts or math.isinf(self.row_s):
            return most
        step = max(_PAUSE_S, _LEAST_PASSES * self.pass_s) / self.row_s
        decoding = sum(self.work(1, s.computed) for s in streams)
        deepest = max(s.computed for s in prompts)
        # However busy the streams are, prompts get half of the time.
        rows = max(step - decoding, decoding) / (1 + self.attention(deepest))
        rows = len(streams) + max(int(rows), _COMPUTE_BOUND_ROWS)
        return min(most, rows // _TILE_ROWS * _TILE_ROWS)
