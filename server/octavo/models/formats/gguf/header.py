"""One GGUF file's header.

The `gguf` package's reader trusts the lengths that it finds, and takes seconds over a vocabulary.
"""

import math
import os
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from gguf.gguf_reader import GGUFReader

MAGIC = b"GGUF"
# Each is about eight times the most that a real file has.
_MOST_HEADER_BYTES, _MOST_ITEMS = 128 << 20, 4 << 20


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # in NumPy's order, the reverse of ggml's
    type: GGMLQuantizationType
    offset: int  # from the end of the header

    @property
    def nbytes(self) -> int:
        values, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // values * size


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    nbytes: int


def read_header(file: IO[bytes]) -> Header:
    """Raises ValueError unless it is sound, and the file holds all that it lists."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if (start := file.read(len(MAGIC))) != MAGIC:
        is_pointer = start == b"vers"
        raise ValueError("it is a Git LFS pointer" if is_pointer else "it does not start with GGUF")
    cursor = _Cursor(file, size)
    if (version := cursor.number(4)) not in (2, 3):
        raise ValueError(f"its version is {version}; Octavo reads 2 and 3, in little-endian order")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.new_name(metadata)
        metadata[key] = cursor.value(GGUFValueType(cursor.number(4)))
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.40}")

    tensors: dict[str, TensorInfo] = {}
    end = 0
    for _ in range(tensor_count):
        name = cursor.new_name(tensors)
        tensors[name] = info = cursor.tensor_info(name)
        if info.offset != end + -end % alignment:
            raise ValueError(f"the tensor {name!r:.80} does not follow the one before it")
        end = info.offset + info.nbytes
    nbytes = cursor.position + -cursor.position % alignment
    if tensors and nbytes + end > size:
        raise ValueError(f"it has {size:,} bytes, and its header lists {nbytes + end:,}")
    return Header(metadata, tensors, nbytes)


class _Cursor:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._end, self.position = file, min(size, _MOST_HEADER_BYTES), file.tell()

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > self._end or len(content := self._file.read(count)) < count:
            raise ValueError(f"its header runs past byte {self._end:,}")
        return content

    def number(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def count(self) -> int:
        if (count := self.number(8)) > _MOST_ITEMS:
            raise ValueError(f"its header has a list of {count:,} items")
        return count

    def string(self) -> str:
        return self.take(self.number(8)).decode()

    def new_name(self, seen: dict[str, Any]) -> str:
        if (name := self.string()) in seen:
            raise ValueError(f"its header has {name!r:.80} twice")
        return name

    def value(self, kind: GGUFValueType) -> Any:
        if kind == GGUFValueType.ARRAY:
            return self._list(GGUFValueType(self.number(4)), self.count())
        (value,) = self._list(kind, 1)
        # So that 0.7 is not 0.699999988.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _list(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its header has a list of lists")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def tensor_info(self, name: str) -> TensorInfo:
        if (axes := self.number(4)) not in (1, 2, 3, 4):
            raise ValueError(f"the tensor {name!r:.80} has {axes} axes")
        shape = tuple(reversed([self.number(8) for _ in range(axes)]))
        if (code := self.number(4)) not in GGML_QUANT_SIZES:
            raise ValueError(
                f"the tensor {name!r:.80} has type {code}, which the gguf package does not know. "
                "A fork or a later version of llama.cpp may have written it"
            )
        kind = GGMLQuantizationType(code)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"the {kind.name} tensor {name!r:.80} has shape {shape}")
        return TensorInfo(shape, kind, self.number(8))
