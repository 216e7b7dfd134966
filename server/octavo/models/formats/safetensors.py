"""safetensors shards."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.models.formats.tensors import Array

np.float8_e4m3fn = ml_dtypes.float8_e4m3fn  # type: ignore[attr-defined]  # safetensors looks there

_FLOATS = "F64", "F32", "F16", "BF16", "F8_E4M3"
# These do not bear on the result: stored buffers, and scales for other runtimes' activations.
_UNNEEDED = "rotary_emb.inv_freq", ".input_scale", ".k_scale", ".v_scale", ".q_scale", ".kv_scale"


class Safetensors:
    def __init__(self, shards: list[Path]) -> None:
        self._shard_of: dict[str, Any] = {}
        for path in shards:
            try:
                shard: Any = safe_open(path, "numpy")
            except SafetensorError as error:
                raise OctavoError(f"{path} is damaged or incomplete: {error}") from error
            self._shard_of |= dict.fromkeys(shard.keys(), shard)
        self.names = {name for name in self._shard_of if not name.endswith(_UNNEEDED)}

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._shard_of[name].get_slice(name).get_shape())

    def read(self, name: str, index: int | None = None) -> Array:
        shard = self._shard_of[name]
        if (dtype := shard.get_slice(name).get_dtype()) not in _FLOATS:
            raise UnsupportedModel(f"the cpu back end cannot read {name}: it is {dtype}")
        values: Array = shard.get_tensor(name) if index is None else shard.get_slice(name)[index]
        return values
