"""What a checkpoint's `quantization_config` says of its FP8 weights, for every back end."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Fp8Checkpoint:
    library: str  # its quant_method
    strategy: str  # a weight scale for each "tensor", "channel" or "block"
    block: tuple[int, int] | None = None
    has_static_scales: bool = False  # single numbers, which hardware may want rounded
    has_cache_scales: bool = False
    has_gaudi2_range: bool = False
    beyond_fp8: str | None = None  # what else a reader must know, such as "with transforms"


def recognise_fp8(model_config: dict[str, Any]) -> Fp8Checkpoint | None:
    config = model_config.get("quantization_config") or {}
    method = config.get("quant_method")
    if method == "fp8":
        block = _pair(config.get("weight_block_size"))
        return Fp8Checkpoint(method, "block" if block else "tensor", block, not block)
    if method != "compressed-tensors":
        return None

    beyond = "with transforms" if config.get("transform_config") else None
    block, first = None, None
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            beyond = f"{weights.get('type')}{weights.get('num_bits')}"
            continue
        if weights.get("strategy") not in ("tensor", "channel", "block"):
            beyond = f"FP8 by {weights.get('strategy')}"
        block, first = _pair(weights.get("block_structure")) or block, first or group
    if not first:
        return None
    inputs = first.get("input_activations")
    return Fp8Checkpoint(
        method,
        first["weights"].get("strategy") or "tensor",
        block,
        has_static_scales=bool(inputs) and not inputs.get("dynamic"),
        has_cache_scales=bool(config.get("kv_cache_scheme")),
        has_gaudi2_range=config.get("fp8_dtype_flavor") == "float8_e4m3fnuz",
        beyond_fp8=beyond,
    )


def _pair(sizes: list[int] | None) -> tuple[int, int] | None:
    return (sizes[0], sizes[1]) if sizes else None
