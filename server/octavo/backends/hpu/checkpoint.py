"""What a checkpoint is, from its config and a few of its bytes: FP8 or not, and which model."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model

_SHAPE_KEYS = "model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
# Manifests hold the digest, so these two are part of their format.
_SAMPLED_TENSORS = 64
_SAMPLED_BYTES = 4096
_FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


@dataclass(frozen=True)
class Fp8Checkpoint:
    library: str  # its quant_method
    strategy: str  # a weight scale for each "tensor", "channel" or "block"
    has_alignable_scales: bool
    has_cache_scales: bool = False
    has_gaudi2_range: bool = False


def quantization_of(model: Model) -> dict[str, Any]:
    return model.description.config.get("quantization_config") or {}


def recognise_fp8(model: Model) -> Fp8Checkpoint | None:
    config = quantization_of(model)
    if config.get("quant_method") == "fp8":
        in_blocks = bool(config.get("weight_block_size"))
        return Fp8Checkpoint("fp8", "block" if in_blocks else "tensor", not in_blocks)
    if config.get("quant_method") == "compressed-tensors":
        for group in (config.get("config_groups") or {}).values():
            weights, inputs = group.get("weights") or {}, group.get("input_activations")
            if (weights.get("type"), weights.get("num_bits")) == ("float", 8):
                return Fp8Checkpoint(
                    "compressed-tensors",
                    weights.get("strategy") or "tensor",
                    has_alignable_scales=bool(inputs) and not inputs.get("dynamic"),
                    has_cache_scales=bool(config.get("kv_cache_scheme")),
                    has_gaudi2_range=config.get("fp8_dtype_flavor") == "float8_e4m3fnuz",
                )
    return None


def shape_of(model: Model) -> dict[str, Any]:
    return {key: model.description.config.get(key) for key in _SHAPE_KEYS}


def weights_on_disk(model: Model) -> list[Path]:
    """All the weights' files, or none. Downloads nothing."""
    try:
        return replace(model.source, on_hub=False).fetch_weights()
    except OctavoError:
        return []


class Weights:
    """Tensors' bytes, mapped but not loaded."""

    def __init__(self, files: list[Path]) -> None:
        self._tensors: dict[str, tuple[str, np.ndarray[Any, Any]]] = {}
        for path in files:
            try:
                content = np.asarray(np.memmap(path, mode="r"))
                start = 8 + int.from_bytes(content[:8].tobytes(), "little")
                header = json.loads(content[8:start].data.tobytes())
            except (OSError, ValueError) as error:
                raise OctavoError(f"{path} is unreadable or damaged. Fetch it again.") from error
            header.pop("__metadata__", None)
            for name, entry in header.items():
                first, end = entry["data_offsets"]
                self._tensors[name] = entry["dtype"], content[start + first : start + end]

    def digest(self) -> str:
        """Tells a fine-tune from its base, however either is named or split into files."""
        names = sorted(self._tensors)
        sampled = names[:: -(-len(names) // _SAMPLED_TENSORS)]
        samples = (self._tensors[name][1][:_SAMPLED_BYTES].tobytes() for name in sampled)
        return hashlib.sha256(b"".join(samples)).hexdigest()

    def largest(self, name: str) -> float | None:
        """The largest magnitude in a tensor, if there is one of that name that is not quantized."""
        dtype, content = self._tensors.get(name, ("", None))
        if content is None or dtype not in _FLOATS:
            return None
        return float(np.abs(content.view(_FLOATS[dtype]).astype(np.float32)).max())
