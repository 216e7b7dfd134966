"""Which model a checkpoint is, from its config and a few of its bytes."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model
from octavo.models.formats.safetensors import Safetensors

_SHAPE_KEYS = "model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
# Manifests hold the digest, so these two are part of their format.
_SAMPLED_TENSORS = 64
_SAMPLED_BYTES = 4096


def shape_of(model: Model) -> dict[str, Any]:
    return {key: model.description.config.get(key) for key in _SHAPE_KEYS}


def weights_on_disk(model: Model) -> list[Path]:
    """All the weights' files, or none. Downloads nothing."""
    try:
        return replace(model.source, on_hub=False).fetch_weights()
    except OctavoError:
        return []


def digest_of(weights: Safetensors) -> str:
    """Tells a fine-tune from its base, however either is named or split into files."""
    names = weights.all_names
    sampled = names[:: -(-len(names) // _SAMPLED_TENSORS)]
    heads = (weights.first_bytes(name, _SAMPLED_BYTES) for name in sampled)
    return hashlib.sha256(b"".join(heads)).hexdigest()


def largest_in(weights: Safetensors, name: str) -> float | None:
    """The largest magnitude in a tensor, if there is one of that name that is not quantized."""
    if name not in weights.names or weights.dtype(name) not in ("BF16", "F16", "F32"):
        return None
    return float(np.abs(weights.read(name).astype(np.float32)).max())
