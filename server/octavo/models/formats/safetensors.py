"""safetensors shards."""

import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.formats.tensors import Array
from octavo.models.source import reading

for _name in "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu":  # safetensors looks for them there
    setattr(np, _name, getattr(ml_dtypes, _name))

_FLOATS = "F64", "F32", "F16", "BF16", "F8_E4M3"
# These do not bear on the result: stored buffers, and scales for other runtimes' activations.
_UNNEEDED = (
    *("rotary_emb.inv_freq", ".input_scale", ".input_zero_point", ".activation_scale"),
    *(".k_scale", ".v_scale", ".q_scale", ".kv_scale"),
)


class Safetensors:
    def __init__(self, shards: list[Path]) -> None:
        self._shard_of: dict[str, Any] = {}
        self._path_of: dict[str, Path] = {}
        for path in shards:
            with reading(path):
                shard: Any = safe_open(path, "numpy")
            self._shard_of |= dict.fromkeys(shard.keys(), shard)
            self._path_of |= dict.fromkeys(shard.keys(), path)
        self.all_names = sorted(self._shard_of)
        self.names = {name for name in self.all_names if not name.endswith(_UNNEEDED)}

    def file_of(self, prefix: str) -> Path:
        """The first that holds a tensor whose name starts so."""
        return next(path for name, path in self._path_of.items() if name.startswith(prefix))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._shard_of[name].get_slice(name).get_shape())

    def dtype(self, name: str) -> str:
        return str(self._shard_of[name].get_slice(name).get_dtype())

    def first_bytes(self, name: str, count: int) -> bytes:
        """As stored, whatever the type. It reads only the rows that hold them."""
        shard, shape = self._shard_of[name], self.shape(name)
        if math.prod(shape) <= count:
            values = shard.get_tensor(name)
        else:
            values = shard.get_slice(name)[: -(-count // math.prod(shape[1:]))]
        return bytes(values.tobytes()[:count])

    def read(self, name: str, index: int | None = None) -> Array:
        if (dtype := self.dtype(name)) not in _FLOATS:
            raise UnsupportedModel(f"the cpu back end cannot read {name}: it is {dtype}")
        return self.read_any(name, index)

    def read_any(self, name: str, index: int | None = None) -> Array:
        """Integers too."""
        shard = self._shard_of[name]
        values: Array = shard.get_tensor(name) if index is None else shard.get_slice(name)[index]
        return values
