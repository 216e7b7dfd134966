"""What a config's `quantization_config` announces, for every back end."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.formats.fp8 import Fp8
from octavo.models.formats.tensors import Tensors

Decoder = Callable[[Tensors], Tensors]  # from the tensors as stored to those that they stand for


@dataclass(frozen=True)
class Fp8Scheme:
    strategy: str  # a weight scale for each "tensor", "channel" or "block"
    block: tuple[int, int] | None = None
    has_static_scales: bool = False  # single numbers, which hardware may want rounded
    has_cache_scales: bool = False
    has_gaudi2_range: bool = False


@dataclass(frozen=True)
class Quantization:
    method: str | None = None  # None for a plain checkpoint
    fp8: Fp8Scheme | None = None
    beyond_fp8: str | None = None  # what else a reader must know, such as "awq"
    bits: float | None = None  # that a weight takes, scales included, if it is stored as codes


def read_quantization(model_config: dict[str, Any]) -> Quantization:
    if not (config := model_config.get("quantization_config")):
        return Quantization()
    match method := config.get("quant_method") or "an unnamed method":
        case "fp8":
            block = _pair(config.get("weight_block_size"))
            return Quantization(method, Fp8Scheme("block" if block else "tensor", block, not block))
        case "gguf":
            return Quantization(method, bits=config["bits"])
        case "compressed-tensors":
            return _read_compressed_tensors(method, config)
    return Quantization(method, beyond_fp8=method)


def _read_compressed_tensors(method: str, config: dict[str, Any]) -> Quantization:
    beyond = f"{method} with transforms" if config.get("transform_config") else None
    block, first = None, None
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            beyond = f"{method} {weights.get('type')}{weights.get('num_bits')}"
            continue
        if weights.get("strategy") not in ("tensor", "channel", "block"):
            beyond = f"{method} FP8 by {weights.get('strategy')}"
        block, first = _pair(weights.get("block_structure")) or block, first or group
    if not first:
        return Quantization(method, beyond_fp8=beyond)
    inputs = first.get("input_activations")
    scheme = Fp8Scheme(
        first["weights"].get("strategy") or "tensor",
        block,
        has_static_scales=bool(inputs) and not inputs.get("dynamic"),
        has_cache_scales=bool(config.get("kv_cache_scheme")),
        has_gaudi2_range=config.get("fp8_dtype_flavor") == "float8_e4m3fnuz",
    )
    return Quantization(method, scheme, beyond)


def _pair(sizes: list[int] | None) -> tuple[int, int] | None:
    return (sizes[0], sizes[1]) if sizes else None


def read_decoder(model_config: dict[str, Any]) -> Decoder:
    """Needs no weights, so a model can be refused before its download."""
    quantization = read_quantization(model_config)
    if other := quantization.beyond_fp8:
        raise UnsupportedModel(f"the cpu back end reads plain and FP8 checkpoints, but not {other}")
    return functools.partial(Fp8, block=quantization.fp8.block if quantization.fp8 else None)
