"""Which format a config's `quantization_config` announces."""

import functools
from collections.abc import Callable
from typing import Any

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.formats.fp8 import Fp8
from octavo.models.formats.tensors import Tensors

Decoder = Callable[[Tensors], Tensors]  # from the tensors as stored to those that they stand for


def read_decoder(config: dict[str, Any]) -> Decoder:
    """Needs no weights, so a model can be refused before its download."""
    quantization = config.get("quantization_config") or {"quant_method": "fp8"}
    method = quantization.get("quant_method")
    block = quantization.get("weight_block_size")
    if method == "compressed-tensors":
        for group in (quantization.get("config_groups") or {}).values():
            weights = group.get("weights") or {}
            if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
                method = f"{method} {weights.get('type')}{weights.get('num_bits')}"
                break
            if weights.get("strategy") not in ("tensor", "channel", "block"):
                method = f"{method} FP8 by {weights.get('strategy')}"
                break
            block = weights.get("block_structure") or block
        if quantization.get("transform_config"):
            method = f"{method} with transforms"
    if method not in ("fp8", "compressed-tensors"):
        raise UnsupportedModel(
            f"the cpu back end reads plain and FP8 checkpoints, but not {method}"
        )
    return functools.partial(Fp8, block=(block[0], block[1]) if block else None)
