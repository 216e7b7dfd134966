"""A table of ops, and the threads and buffers that run it."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt

from octavo.backends.cpu.kernels.layout import Matrix, Step
from octavo.backends.cpu.kernels.operands import LARGEST_OPERAND_BYTES
from octavo.backends.cpu.kernels.products import PRODUCTS
from octavo.backends.cpu.kernels.projection import BAND_BYTES, Projection
from octavo.backends.cpu.kernels.runner import Op, Table
from octavo.backends.cpu.team import Team
from octavo.engine.interfaces import Batch
from octavo.models.formats.tensors import Array
from octavo.simd.amx import TILE_ROWS
from octavo.simd.compiler import Entry
from octavo.simd.linker import Kernels
from octavo.simd.memory import LINE_BYTES, allocate
from octavo.simd.structs import Struct

Call = tuple[Entry[..., Any], Struct]  # a kernel and its arguments

_ARENA_BYTES = 32 << 20  # small buffers lie together, so that they too get huge pages
_NO_MATRIX = Matrix(0, 0, 0, None, None, None)


class Feed(Protocol):
    """Fills buffers of its own, for ops to read, before each step."""

    def feed(self, batch: Batch) -> None: ...


class Workspace:
    """What programs that run in turn can share. Layers that ask for the same buffer get one."""

    def __init__(self, kernels: Kernels, threads: int, max_rows: int) -> None:
        self.kernels, self.threads, self.max_rows = kernels, threads, max_rows
        self._buffers: dict[Hashable, Array] = {}
        self._unused: Array = np.empty(0, np.uint8)
        self.team = Team(kernels, threads)

    def buffer(self, name: Hashable, *shape: int, dtype: npt.DTypeLike = np.float32) -> Array:
        if (key := (name, shape, np.dtype(dtype))) not in self._buffers:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            if size > len(self._unused):
                self._unused = allocate((max(size, _ARENA_BYTES),), np.uint8)
            self._buffers[key] = self._unused[:size].view(dtype).reshape(shape)
            self._unused = self._unused[size + -size % LINE_BYTES :]
        return self._buffers[key]

    def operands(self, role: str, matrix: Matrix, copies: int = 1) -> Array:
        """Room for a matrix's input, with so many `copies` of each row, and what AMX reads past."""
        size = (matrix.groups * copies * self.max_rows + TILE_ROWS) * LARGEST_OPERAND_BYTES
        return self.buffer(role, size, dtype=np.uint8)


class Program:
    def __init__(self, workspace: Workspace) -> None:
        self.threads, self.max_rows = workspace.threads, workspace.max_rows
        self.buffer, self.address = workspace.buffer, workspace.kernels.address
        self._workspace = workspace
        self._ops: list[tuple[Call, Call, Matrix | None]] = []
        self._feeds: dict[Hashable, Any] = {}
        self._table: Table | None = None

    def add(self, plan: Call, run: Call, reads: Matrix | None = None) -> None:
        """See `runner.Op`. Threads prefetch a matrix that the op `reads` in order, as they wait."""
        self._ops.append((plan, run, reads))
        self._table = None

    def feed[AnyFeed: Feed](self, make: Callable[..., AnyFeed], *key: Hashable) -> AnyFeed:
        """`make(self, *key)`, which ops that give the same key share."""
        if (make, key) not in self._feeds:
            self._feeds[make, key] = make(self, *key)
        feed: AnyFeed = self._feeds[make, key]
        return feed

    def projection(
        self, role: str, matrix: Matrix, selection: int, width: int = 1, copies: int = 1
    ) -> Projection:
        return Projection(
            matrix,
            self.address(PRODUCTS[matrix.format]),
            self._workspace.operands(role, matrix, copies),
            selection,
            width,
            self.buffer("sums", self.threads, width * BAND_BYTES, dtype=np.uint8),
        )

    def run(self, batch: Batch) -> None:
        rows = len(batch.positions)
        for feed in self._feeds.values():
            feed.feed(batch)
        step = Step(
            rows=rows,
            logit_count=len(batch.logit_rows),
            threads=self.threads,
            positions=batch.positions,
            logit_rows=batch.logit_rows,
            logits_before=batch.logit_rows.searchsorted(np.arange(rows + 1)).astype(np.int32),
            block_ids=batch.block_ids,
            table_length=batch.block_starts[-1],
            table_starts=batch.table_starts(),
            chunks=len(batch.token_starts) - 1,
            token_starts=batch.token_starts,
            **(vars(batch.states) if batch.states else {}),
        )
        self._table = self._table or self._link()
        self._workspace.team.run(self._table, step)

    def _link(self) -> Table:
        ops, coming = [], _NO_MATRIX
        for (plan, planned), (run, arguments), reads in reversed(self._ops):
            coming = reads or coming
            ops.append(
                Op(
                    self.address(plan),
                    planned.address,
                    self.address(run),
                    arguments.address,
                    coming,
                )
            )
        return Table(ops[::-1], len(ops))
