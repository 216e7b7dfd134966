"""Which model a checkpoint is, from its config and a few of its bytes."""

import hashlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import safe_open

from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model
from octavo.models.source import reading

_SHAPE_KEYS = "model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
# Manifests hold the digest, so these two are part of their format.
_SAMPLED_TENSORS = 64
_SAMPLED_BYTES = 4096
for _name in "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu":  # safetensors looks for them there
    setattr(np, _name, getattr(ml_dtypes, _name))


def quantization_of(model: Model) -> dict[str, Any]:
    return model.description.config.get("quantization_config") or {}


def shape_of(model: Model) -> dict[str, Any]:
    return {key: model.description.config.get(key) for key in _SHAPE_KEYS}


def weights_on_disk(model: Model) -> list[Path]:
    """All the weights' files, or none. Downloads nothing."""
    try:
        return replace(model.source, on_hub=False).fetch_weights()
    except OctavoError:
        return []


class Weights:
    """Tensors, of which only what is asked for is read."""

    def __init__(self, files: list[Path]) -> None:
        self._shard_of: dict[str, Any] = {}
        for path in files:
            with reading(path):
                shard: Any = safe_open(path, "numpy")
            self._shard_of |= dict.fromkeys(shard.keys(), shard)

    def digest(self) -> str:
        """Tells a fine-tune from its base, however either is named or split into files."""
        names = sorted(self._shard_of)
        sampled = names[:: -(-len(names) // _SAMPLED_TENSORS)]
        return hashlib.sha256(b"".join(map(self._first_bytes, sampled))).hexdigest()

    def _first_bytes(self, name: str) -> bytes:
        shard = self._shard_of[name]
        shape = shard.get_slice(name).get_shape()
        if math.prod(shape) <= _SAMPLED_BYTES:
            values = shard.get_tensor(name)
        else:
            values = shard.get_slice(name)[: -(-_SAMPLED_BYTES // math.prod(shape[1:]))]
        return bytes(values.tobytes()[:_SAMPLED_BYTES])

    def largest(self, name: str) -> float | None:
        """The largest magnitude in a tensor, if there is one of that name that is not quantized."""
        shard = self._shard_of.get(name)
        if not shard or shard.get_slice(name).get_dtype() not in ("BF16", "F16", "F32"):
            return None
        return float(np.abs(shard.get_tensor(name).astype(np.float32)).max())
