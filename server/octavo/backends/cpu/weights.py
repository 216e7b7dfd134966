"""Converted weights on disk: one file that is mapped into memory, and an index of what is where."""

import mmap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from octavo.backends.cpu.coded_panels import read_rows
from octavo.backends.cpu.kernels.layout import Matrix, groups_in
from octavo.backends.cpu.panels import widen_bfloat16
from octavo.models.formats.tensors import Array
from octavo.models.spec import ModelSpec
from octavo.simd.memory import prefer_huge_pages
from octavo.simd.vector import LANES

_DATA, _INDEX = "weights.bin", "weights.json"

Matrices = Mapping[str, Matrix]  # a layer's, by role
Span = tuple[int, int]  # of bytes in the file
StoredMatrix = dict[str, int | Span | None]  # its fields, with spans for arrays
StoredLayer = dict[str, StoredMatrix]


class Index(msgspec.Struct, frozen=True):
    embeddings: Span | StoredMatrix  # rows of bfloat16, or codes
    stages: list[StoredLayer]


class Weights:
    def __init__(self, spec: ModelSpec, folder: Path) -> None:
        index = msgspec.json.decode((folder / _INDEX).read_bytes(), type=Index)
        with (folder / _DATA).open("rb") as file:
            pages = prefer_huge_pages(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        data = np.frombuffer(pages, np.uint8)

        def load(fields: dict[str, Any]) -> Matrix:
            arrays: dict[str, Any] = {name: data[slice(*x)] for name, x in _spans(fields).items()}
            return Matrix(**fields | arrays)

        self.stages: list[Matrices] = [
            {role: load(fields) for role, fields in stage.items()} for stage in index.stages
        ]
        stored = [fields for stage in index.stages for fields in stage.values()]
        self._row_shape = groups_in(spec.hidden_size), LANES
        self._embeddings: Matrix | Array
        if isinstance(table := index.embeddings, dict):
            self._embeddings = load(table)
        else:
            self._embeddings = data[slice(*table)].view(np.uint16).reshape(-1, *self._row_shape)
            table = {"rows": table}
        self._embedding_scale = np.float32(spec.embedding_scale)
        self.matrix_bytes = sum(m.weights.nbytes for stage in self.stages for m in stage.values())
        # Constants are tiny, or else tables of which only a few rows are ever read.
        counted = [fields | {"constants": None} for fields in (table, *stored)]
        spans = {span for fields in counted for span in _spans(fields).values()}
        self.total_bytes = sum(end - start for start, end in spans)

    def embed(self, token_ids: Array) -> Array:
        """float32 [tokens, groups, 64]"""
        if isinstance(self._embeddings, Matrix):
            rows = read_rows(self._embeddings, token_ids).reshape(-1, *self._row_shape)
        else:
            rows = widen_bfloat16(self._embeddings[token_ids])
        return rows * self._embedding_scale


class WeightsWriter:
    def __init__(self, spec: ModelSpec, folder: Path, embeddings: Iterable[Array] = ()) -> None:
        self._spec, self._folder = spec, folder
        self._embeddings: Span | StoredMatrix = self._append(embeddings)
        self._stages: dict[int, StoredLayer] = {}

    def write(self, stage: int, matrices: Matrices) -> None:
        """Replaces what was written for that stage before."""
        self._stages[stage] = {role: self._store(x.fields()) for role, x in matrices.items()}

    def write_embeddings(self, table: Iterable[Array] | Matrix, is_tied: bool) -> None:
        """Codes that are tied to the head share the weights that were last written for it."""
        if not isinstance(table, Matrix):
            self._embeddings = self._append(table)
            return
        (head,) = self._stages[len(self._spec.layers)].values()
        shared = {name: head[name] for name in ("weights", "codings") if is_tied}
        self._embeddings = self._store(table.fields() | shared)

    def open(self) -> Weights:
        """Everything written so far. Writing may go on."""
        index = Index(self._embeddings, list(self._stages.values()))
        (self._folder / _INDEX).write_bytes(msgspec.json.encode(index))
        return Weights(self._spec, self._folder)

    def _store(self, fields: dict[str, Any]) -> StoredMatrix:
        return {
            name: self._append([value]) if isinstance(value, np.ndarray) else value
            for name, value in fields.items()
        }

    def _append(self, pieces: Iterable[Array]) -> Span:
        """Every piece is whole cache lines, so all stay aligned."""
        with (self._folder / _DATA).open("ab") as file:
            start = file.tell()
            file.writelines(np.ascontiguousarray(piece).data for piece in pieces)
            return start, file.tell()


def _spans(fields: dict[str, Any]) -> dict[str, Span]:
    return {name: value for name, value in fields.items() if isinstance(value, tuple)}
