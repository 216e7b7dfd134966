"""Packed weights on disk: one file that is mapped into memory, and a table of what is where."""

import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from octavo.backends.cpu.kernels.layout import ADDRESS_FIELDS, MATRIX, Record, Records
from octavo.backends.cpu.kernels.operands import PANEL_BYTES
from octavo.simd.memory import LINE_BYTES, prefer_huge_pages
from octavo.simd.vector import LANES

Array = npt.NDArray[Any]

_DATA, _TABLE = "{}.bin", "{}.npy"


def _weight_bytes(matrix: Record) -> int:
    return int(PANEL_BYTES[matrix["format"]] * matrix["groups"] * matrix["panels"])


@dataclass(frozen=True)
class Weights:
    data: npt.NDArray[np.uint8]  # starts with a line of padding, then the embeddings
    table: Records  # MATRIX, with offsets into `data`

    @classmethod
    def open(cls, folder: Path, name: str) -> "Weights":
        with (folder / _DATA.format(name)).open("rb") as file:
            pages = prefer_huge_pages(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        return cls(np.frombuffer(pages, np.uint8), np.load(folder / _TABLE.format(name)))

    def matrices(self) -> Records:
        """The table with addresses, which are good for as long as this object lives."""
        matrices = self.table.copy()
        for field in ADDRESS_FIELDS:
            matrices[field][matrices[field] != 0] += self.data.ctypes.data
        return matrices

    def matrix_bytes(self) -> int:
        """What a step reads: of the embeddings, only the rows in use."""
        return int(sum(map(_weight_bytes, self.table)))

    def array(self, offset: int, dtype: npt.DTypeLike, *shape: int) -> Array:
        return np.ndarray(shape, dtype, self.data, offset)

    def embeddings(self) -> Array:
        """bfloat16 bits [padded vocabulary, groups, 64], as the LM head's shape implies.

        Serving does without ml_dtypes, whose import takes most of a second.
        """
        head = self.table[-1]
        return self.array(LINE_BYTES, np.uint16, head["panels"] * LANES, head["groups"], LANES)

    def copy(self, matrix: Record, fields: Iterable[str], writer: "WeightsWriter") -> Record:
        """The record of `matrix`, with the data of `fields` written again by `writer`."""
        inputs, outputs = matrix["groups"] * LANES, matrix["panels"] * LANES
        sizes = {"weights": _weight_bytes(matrix), "input_gains": 4 * inputs}
        result = matrix.copy()
        for field in fields:
            if offset := matrix[field]:
                result[field] = writer.write([self.data[offset:][: sizes.get(field, 4 * outputs)]])
        return result


class WeightsWriter:
    """Write the embeddings first, then everything else in any order."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._file: BinaryIO = (folder / _DATA.format(name)).open("wb")
        self._file.write(bytes(LINE_BYTES))  # so that an offset of zero can mean "absent"

    def write(self, pieces: Iterable[Array]) -> int:
        """Returns the offset. Every piece is whole lines, so all stay aligned."""
        offset = self._file.tell()
        for piece in pieces:
            self._file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        return offset

    def write_floats(self, values: Array | None) -> int:
        return 0 if values is None else self.write([values.astype(np.float32)])

    def publish(self, table: list[Record]) -> Weights:
        """Everything written so far. Writing may go on."""
        self._file.flush()
        np.save(self._folder / _TABLE.format(self._name), np.array(table, MATRIX))
        return Weights.open(self._folder, self._name)

    def close(self) -> None:
        self._file.close()


def delete_weights(folder: Path, name: str) -> None:
    for pattern in _DATA, _TABLE:
        (folder / pattern.format(name)).unlink()
