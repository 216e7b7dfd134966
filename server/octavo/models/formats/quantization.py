"""What a config's `quantization_config` announces, for every back end."""

from dataclasses import dataclass, replace
from typing import Any

from octavo.diagnostics.errors import UnsupportedModel

_LAYOUTS = {"awq": ("awq", "gemm"), "gptq": ("gptq", "gptq_v2")}
_GPTQ_BITS = 2, 3, 4, 8


@dataclass(frozen=True)
class Fp8Scheme:
    strategy: str  # a weight scale for each "tensor", "channel" or "block"
    block: tuple[int, int] | None = None
    has_static_scales: bool = False  # single numbers, which hardware may want rounded
    has_cache_scales: bool = False
    has_gaudi2_range: bool = False


@dataclass(frozen=True)
class Packing:
    layout: str  # "awq", "gptq", "gptq_v2", "compressed-tensors" or "mxfp4"
    group_sizes: tuple[int, ...] = ()  # that the config names


@dataclass(frozen=True)
class Quantization:
    method: str | None = None  # None for a plain checkpoint
    fp8: Fp8Scheme | None = None
    beyond_fp8: str | None = None  # what else a reader must know, such as "awq"
    bits: float | None = None  # that a weight takes, scales included, if it is stored as codes
    packing: Packing | None = None
    unreadable: str | None = None  # what no reader here knows


def read_quantization(model_config: dict[str, Any]) -> Quantization:
    text = model_config.get("text_config") or {}
    if not (config := model_config.get("quantization_config") or text.get("quantization_config")):
        return Quantization()
    match method := config.get("quant_method") or "an unnamed method":
        case "fp8":
            block = _pair(config.get("weight_block_size"))
            return Quantization(method, Fp8Scheme("block" if block else "tensor", block, not block))
        case "gguf":
            return Quantization(method, bits=config["bits"])
        case "awq" | "gptq":
            return _read_awq_or_gptq(method, config)
        case "mxfp4":
            return Quantization(method, beyond_fp8=method, bits=4.25, packing=Packing(method))
        case "compressed-tensors":
            return _read_compressed_tensors(method, config)
    return Quantization(method, beyond_fp8=method, unreadable=method)


def _read_awq_or_gptq(method: str, config: dict[str, Any]) -> Quantization:
    """Each also has layouts for particular GPU kernels."""
    keys = ("version", "format") if method == "awq" else ("checkpoint_format", "format")
    layout = str(next(filter(None, map(config.get, keys)), method)).lower()
    layout = "marlin" if config.get("is_marlin_format") else layout
    bits, group_size = config.get("bits") or 4, config.get("group_size")
    if layout not in _LAYOUTS[method] or bits not in (_GPTQ_BITS if method == "gptq" else [4]):
        return Quantization(method, beyond_fp8=method, unreadable=f"{bits}-bit {method} ({layout})")
    packing = Packing("awq" if method == "awq" else layout, _positive(group_size))
    return Quantization(method, None, method, _with_scales(bits, group_size), packing)


def _read_compressed_tensors(method: str, config: dict[str, Any]) -> Quantization:
    unreadable = f"{method} with transforms" if config.get("transform_config") else None
    if "marlin" in str(config.get("format")):
        unreadable = f"{method} in the {config['format']} layout"
    floats, integers = [], []
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        kind, bits, strategy = (weights.get(key) for key in ("type", "num_bits", "strategy"))
        if (kind, bits) == ("float", 8):
            floats.append(group)
            if strategy not in ("tensor", "channel", "block"):
                unreadable = f"{method} FP8 by {strategy}"
        elif kind == "int" and bits in range(2, 9) and strategy != "block":
            integers.append(weights)
        else:
            unreadable = f"{method} {kind}{bits}"
    found = Quantization(method, beyond_fp8=unreadable, unreadable=unreadable)
    if integers:
        widest = max(integers, key=lambda weights: weights["num_bits"])
        bits = 8 if config.get("format") == "int-quantized" else widest["num_bits"]
        found = replace(
            found,
            beyond_fp8=unreadable or f"{method} int{widest['num_bits']}",
            bits=_with_scales(bits, widest.get("group_size")),
            packing=Packing(method, _positive(*(x.get("group_size") for x in integers))),
        )
    if not floats:
        return found
    inputs = floats[0].get("input_activations")
    blocks = [_pair(group["weights"].get("block_structure")) for group in reversed(floats)]
    scheme = Fp8Scheme(
        floats[0]["weights"].get("strategy") or "tensor",
        next(filter(None, blocks), None),
        has_static_scales=bool(inputs) and not inputs.get("dynamic"),
        has_cache_scales=bool(config.get("kv_cache_scheme")),
        has_gaudi2_range=config.get("fp8_dtype_flavor") == "float8_e4m3fnuz",
    )
    return replace(found, fp8=scheme)


def _positive(*group_sizes: object) -> tuple[int, ...]:
    """-1 and null stand for a whole row."""
    return tuple(size for size in group_sizes if isinstance(size, int) and size > 0)


def _with_scales(bits: int, group_size: object) -> float:
    """A scale and an offset take 16 bits each."""
    return bits + sum(32 / size for size in _positive(group_size))


def _pair(sizes: list[int] | None) -> tuple[int, int] | None:
    return (sizes[0], sizes[1]) if sizes else None


def check_readable(model_config: dict[str, Any]) -> None:
    """Needs no weights, so a model can be refused before its download."""
    if other := read_quantization(model_config).unreadable:
        raise UnsupportedModel(f"the cpu back end does not read {other} checkpoints")
