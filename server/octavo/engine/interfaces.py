"""The two seams: an `Engine` serves requests, and an `Executor` computes logits for ours."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from octavo.engine.cache.groups import CacheGroup, Recurrent
from octavo.protocol.messages import Capacity, Report

Logits = npt.NDArray[np.float32]
Integers = npt.NDArray[np.int32]


class Engine(Protocol):
    """Called from one thread. Each added request ends with one final delta, or by `abort`."""

    capacity: Capacity

    def add(self, request: Any) -> None:
        """A `Request` or, for an embedding or rerank model, a `PoolingRequest`."""

    def abort(self, request_id: int) -> None:
        """Does nothing if the request has ended."""

    def has_work(self) -> bool: ...

    def step(self) -> Report | None:
        """Returns soon, so that commands are heard: with None, if there has been no progress."""

    def shutdown(self) -> None: ...


class Stop(NamedTuple):
    """A recurrent state, and where it is kept."""

    position: int  # how many tokens it has seen: whole blocks
    block_ids: Integers


class StatePlan(NamedTuple):
    """Where a chunk's recurrent state comes from, and where it goes."""

    recent_ids: Integers  # blocks with the tokens since the last stop: two blocks of them at most
    stops: list[Stop]  # the first is read, unless it is at zero; the others are written, in order


@dataclass(frozen=True, slots=True)
class Chunk:
    """Successive tokens of one sequence."""

    token_ids: list[int]
    past: int  # tokens of the sequence already in the cache
    block_ids: npt.ArrayLike  # [cache groups, blocks] of the sequence, at least up to these tokens
    wanted: Collection[int]  # which of `token_ids` need logits, in order
    states: StatePlan | None = None


@dataclass(frozen=True)
class StatePlans:
    """Those of a batch's chunks, laid end to end."""

    stop_starts: Integers  # [chunks + 1]
    stop_positions: Integers  # [stops]
    state_ids: Integers  # [stops, state blocks]
    recent_ids: Integers  # [chunks, recent blocks]

    @classmethod
    def of(cls, plans: list[StatePlan]) -> "StatePlans":
        stops = [stop for plan in plans for stop in plan.stops]
        columns = (
            np.cumsum([0, *(len(plan.stops) for plan in plans)]),
            [stop.position for stop in stops],
            [stop.block_ids for stop in stops],
            [plan.recent_ids for plan in plans],
        )
        return cls(*(np.array(column, np.int32) for column in columns))


@dataclass(frozen=True)
class Batch:
    """Chunks laid end to end, with no padding."""

    token_ids: Integers  # [tokens]
    positions: Integers  # [tokens]
    token_starts: Integers  # [chunks + 1]
    block_ids: Integers  # for each cache group in turn, the chunks' tables up to their last token
    block_starts: Integers  # [chunks + 1] within a group
    logit_rows: Integers  # offsets into `token_ids`
    states: StatePlans | None = None

    @classmethod
    def of(cls, chunks: list[Chunk], block_tokens: int) -> "Batch":
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        tables, token_starts, block_starts = [], [0], [0]
        for chunk in chunks:
            end = chunk.past + len(chunk.token_ids)
            logit_rows += [len(tokens) + offset for offset in chunk.wanted]
            tokens += chunk.token_ids
            positions += range(chunk.past, end)
            tables.append(np.atleast_2d(chunk.block_ids)[:, : -(-end // block_tokens)])
            token_starts.append(len(tokens))
            block_starts.append(block_starts[-1] + tables[-1].shape[1])
        blocks = np.concatenate(tables, 1).ravel()
        columns = tokens, positions, token_starts, blocks, block_starts, logit_rows
        batch = cls(*(np.array(column, np.int32) for column in columns))  # type: ignore[arg-type]
        plans = [chunk.states for chunk in chunks if chunk.states]
        return replace(batch, states=StatePlans.of(plans)) if plans else batch

    def table_starts(self) -> Integers:
        """For each token, where its chunk's table starts within a group."""
        return self.block_starts[:-1].repeat(np.diff(self.token_starts))


class Executor(Protocol):
    block_tokens: int
    block_count: int
    cache_groups: tuple[CacheGroup, ...]
    recurrent: Recurrent

    def forward(self, batch: Batch) -> Logits:
        """Caches the tokens. Returns [logit rows, vocabulary], valid until the next call."""

    def shutdown(self) -> None: ...
