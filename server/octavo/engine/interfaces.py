"""The two seams: an `Engine` serves requests, and an `Executor` computes logits for ours."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt

from octavo.protocol.messages import Capacity, Report, Request

Logits = npt.NDArray[np.float32]


class Engine(Protocol):
    """Called from one thread. Each added request ends with one final delta, or by `abort`."""

    capacity: Capacity

    def add(self, request: Request) -> None: ...

    def abort(self, request_id: int) -> None:
        """Does nothing if the request has ended."""

    def has_work(self) -> bool: ...

    def step(self) -> Report | None:
        """Returns soon, so that commands are heard: with None, if there has been no progress."""

    def shutdown(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Chunk:
    """Successive tokens of one sequence."""

    token_ids: list[int]
    past: int  # tokens of the sequence already in the cache
    block_ids: list[int]  # the sequence's blocks, covering at least these tokens
    wanted: range  # which of `token_ids` need logits


@dataclass(frozen=True)
class Batch:
    """Runs laid end to end, with no padding. All arrays are int32."""

    token_ids: npt.NDArray[np.int32]  # [tokens]
    positions: npt.NDArray[np.int32]  # [tokens]
    token_starts: npt.NDArray[np.int32]  # [runs + 1]
    block_ids: npt.NDArray[np.int32]  # the runs' block tables, up to their last token
    block_starts: npt.NDArray[np.int32]  # [runs + 1]
    logit_rows: npt.NDArray[np.int32]  # offsets into `token_ids`

    @classmethod
    def of(cls, runs: list[Chunk], block_tokens: int) -> "Batch":
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        logit_rows: list[int] = []
        token_starts, block_starts = [0], [0]
        for run in runs:
            end = run.past + len(run.token_ids)
            logit_rows += [len(tokens) + offset for offset in run.wanted]
            tokens += run.token_ids
            positions += range(run.past, end)
            blocks += run.block_ids[: -(-end // block_tokens)]
            token_starts.append(len(tokens))
            block_starts.append(len(blocks))
        columns = tokens, positions, token_starts, blocks, block_starts, logit_rows
        return cls(*(np.array(column, np.int32) for column in columns))


class Executor(Protocol):
    block_tokens: int
    block_count: int

    def forward(self, batch: Batch) -> Logits:
        """Caches the tokens. Returns [logit rows, vocabulary], valid until the next call."""

    def shutdown(self) -> None: ...
