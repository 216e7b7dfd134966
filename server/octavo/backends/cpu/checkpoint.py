"""Reads safetensors shards, one tensor at a time, whatever their float format."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from octavo.backends.cpu.weights import Array
from octavo.diagnostics.errors import OctavoError, UnsupportedModel

np.float8_e4m3fn = ml_dtypes.float8_e4m3fn  # type: ignore[attr-defined]  # safetensors looks there

_FLOATS = "F64", "F32", "F16", "BF16", "F8_E4M3"
# These do not bear on the result: stored buffers, and scales for other runtimes' activations.
_UNNEEDED = "rotary_emb.inv_freq", ".input_scale", ".k_scale", ".v_scale", ".q_scale", ".kv_scale"


class Checkpoint:
    def __init__(self, shards: list[Path], fp8_block: tuple[int, int] | None) -> None:
        self._fp8_block = fp8_block
        self._shard_of: dict[str, Any] = {}
        for path in shards:
            try:
                shard: Any = safe_open(path, "numpy")
            except SafetensorError as error:
                raise OctavoError(f"{path} is damaged or incomplete: {error}") from error
            self._shard_of |= dict.fromkeys(shard.keys(), shard)
        self._unread = {name for name in self._shard_of if not name.endswith(_UNNEEDED)}

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def vector(self, name: str, size: int) -> Array:
        """As float32."""
        return self._read(name, (size,)).astype(np.float32)

    def matrix(self, name: str, rows: int, columns: int) -> Array:
        """As bfloat16."""
        values = self._read(name, (rows, columns))
        if values.dtype == ml_dtypes.float8_e4m3fn:
            values = values.astype(np.float32) * self._fp8_scales(name, rows, columns)
        return values.astype(ml_dtypes.bfloat16, copy=False)

    def check_all_read(self) -> None:
        if self._unread:
            raise UnsupportedModel(
                f"the cpu back end has no use for the tensor {min(self._unread)}"
            )

    def _read(self, name: str, shape: tuple[int, ...] | None = None) -> Array:
        if name not in self:
            raise OctavoError(f"The checkpoint has no tensor {name}.")
        header = self._shard_of[name].get_slice(name)
        if header.get_dtype() not in _FLOATS:
            raise UnsupportedModel(
                f"the cpu back end cannot read {name}: it is {header.get_dtype()}"
            )
        if shape and tuple(header.get_shape()) != shape:
            raise OctavoError(
                f"{name} has shape {header.get_shape()}; config.json implies {shape}."
            )
        self._unread.discard(name)
        values: Array = self._shard_of[name].get_tensor(name)
        return values

    def _fp8_scales(self, name: str, rows: int, columns: int) -> Array:
        # Despite its name, `scale_inv` multiplies too.
        suffix = "_scale_inv" if f"{name}_scale_inv" in self else "_scale"
        scales = self._read(name + suffix).astype(np.float32)
        if self._fp8_block and scales.ndim == 2:
            tall, wide = self._fp8_block
            if scales.shape == (-(-rows // tall), -(-columns // wide)):
                return scales.repeat(tall, 0)[:rows].repeat(wide, 1)[:, :columns]
        if scales.size not in (1, rows):
            raise UnsupportedModel(f"the cpu back end cannot place the FP8 scales of {name}")
        return scales.reshape(-1, 1)
