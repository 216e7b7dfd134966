"""Gaudi's FP8 linear layers on a CPU, by INC's own flow and scale functions, for `octavo quality`.

Attention and the KV cache stay in bfloat16: INC quantizes them only on a card.
"""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from octavo.backends.hpu import preflight
from octavo.backends.hpu.inc_config import IncConfig, parse_config, read_keys
from octavo.backends.hpu.options import check_alignment, config_path_of, generation_of
from octavo.backends.hpu.scales import E4M3_MAX
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.engine.interfaces import Logits
from octavo.models.description import Model
from octavo.models.formats.quantization import Fp8Scheme, read_quantization

# INC reads both as it is imported. It must leave a card alone, and would log every module.
os.environ["INC_TARGET_DEVICE"] = "cpu"
os.environ.setdefault("LOGLEVEL", "ERROR")
logging.disable(logging.WARNING)  # torchao lists the GPU kernels that it cannot load
try:
    import safetensors.torch
    import torch
    import torchao  # noqa: F401  (INC would import it later, with the warnings on)
    import transformers
    from neural_compressor.torch import quantization as inc
    from neural_compressor.torch.algorithms.fp8_quant._core.fp_utils import get_fullscale
    from neural_compressor.torch.algorithms.fp8_quant._core.patching_common import (
        parent_child_mod_dict,
    )
    from neural_compressor.torch.algorithms.fp8_quant._core.scale_methods import (
        round_scales_function,
    )
    from neural_compressor.torch.algorithms.fp8_quant.model_configs import IMOD_DICT
    from neural_compressor.torch.utils.auto_accelerator import INCAcceleratorType
except ModuleNotFoundError as error:
    raise OctavoError(
        f"Simulating Gaudi needs {error.name}. Install Octavo with its `hpu` extra."
    ) from error
finally:
    logging.disable(logging.NOTSET)

Network = Any  # a transformers model
Variants = Iterator[tuple[str, Network]]

_USUAL_METHODS = "maxabs_hw", "maxabs_pow2"
_NUMERIC_KEYS = "scale_method", "fp8_config", "device_for_scales"
# A config's lists speak of vLLM's modules: these are their names and classes there.
_IN_VLLM = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), ("qkv_proj", "QKVParallelLinear")),
    **dict.fromkeys(
        ("gate_proj", "up_proj", "gate_up_proj"), ("gate_up_proj", "MergedColumnParallelLinear")
    ),
    "o_proj": ("o_proj", "RowParallelLinear"),
    "down_proj": ("down_proj", "RowParallelLinear"),
    "lm_head": ("lm_head", "ParallelLMHead"),
}


def variants(settings: Settings, model: Model, tokens: list[int]) -> Variants:
    """The reference, then each way of quantizing it, with a label."""
    model.source.check_served_by("hpu")
    generation, quantization = generation_of(settings), read_quantization(model.description.config)
    check_alignment(settings, fp8 := quantization.fp8)
    transformers.logging.disable_progress_bar()
    path = config_path_of(settings)
    is_compressed = quantization.method == "compressed-tensors" and not quantization.beyond_fp8
    if is_compressed and fp8 and fp8.strategy != "block":
        if path:
            raise OctavoError(
                "An FP8 checkpoint is simulated with its own scales. "
                "Drop --quant-config and QUANT_CONFIG."
            )
        return _checkpoint_variants(model, fp8, generation)
    if quantization.method:
        raise OctavoError(
            f"Cannot simulate {settings.model}. Give an unquantized model, or a compressed-tensors "
            "FP8 checkpoint with a scale per tensor or channel."
        )
    usual = [{"mode": "QUANTIZE", "scale_method": method} for method in _USUAL_METHODS]
    configs = [(keys, parse_config(keys, path)) for keys in ([read_keys(path)] if path else usual)]
    for _, config in configs:
        preflight.check_method(config, generation)
        searches = any(method.weight.scale_value_type == "OPT" for method in config.methods)
        if searches or config.dynamic_quantization:
            raise OctavoError(
                f"INC runs scale_method {config.method_name.lower()} only on a card. "
                "On a CPU, it has no dynamic scales and no `opt` methods."
            )
    return _inc_variants(model, configs, generation, tokens)


class _Float32Products(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """A card also sums in float32, and most CPUs multiply bfloat16 matrices very slowly."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function not in (torch.matmul, torch.nn.functional.linear):
            return function(*arguments, **options or {})
        wide = (None if tensor is None else tensor.float() for tensor in arguments)
        return function(*wide, **options or {}).to(arguments[0].dtype)


def score(network: Network, tokens: list[int]) -> tuple[Logits, int, int]:
    """The logits, the weights' bytes and the cache's bytes per token."""
    with torch.no_grad(), _Float32Products(), warnings.catch_warnings(action="ignore"):
        output = network(torch.tensor([tokens]), use_cache=True)
    layers = output.past_key_values.layers
    token_bytes = sum(2 * layer.keys[0, :, 0].nbytes for layer in layers)
    weight_bytes = sum(parameter.nbytes for parameter in network.parameters())
    weight_bytes = getattr(network, "stored_bytes", weight_bytes)  # before dequantizing
    return output.logits[0].float().numpy(), weight_bytes, token_bytes


def _load(model: Model) -> Network:
    model.source.fetch_weights()
    return transformers.AutoModelForCausalLM.from_pretrained(
        model.source.folder, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False
    )


def _change_input(module: Any, change: Callable[[Any], Any]) -> None:
    module.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]),))


def _inc_variants(
    model: Model,
    configs: list[tuple[dict[str, Any], IncConfig]],
    generation: str,
    tokens: list[int],
) -> Variants:
    yield "bf16", _load(model)
    # In a folder that goes away, so that nothing can be served from these measurements.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"

        def inc_config(network: Network, mode: str, keys: dict[str, Any], config: IncConfig) -> Any:
            content = {
                "mode": mode,
                "dump_stats_path": f"{folder}/cpu",
                "use_qdq": True,  # the only way on a CPU
                "device_for_scales": generation,
                "allowlist": {"names": _selected(network, config), "types": []},
            }
            numeric = {key: keys[key] for key in _NUMERIC_KEYS if key in keys}
            path.write_text(json.dumps(content | numeric))
            return inc.FP8Config.from_json_file(str(path))

        network = _load(model)
        network = inc.prepare(network, inc_config(network, "MEASURE", *configs[0]))
        score(network, tokens[: max(1, len(tokens) // 2)])  # the rest is unseen, as requests are
        inc.finalize_calibration(network)
        for keys, config in configs:
            del network
            parent_child_mod_dict.clear()  # these two would keep each copy of the model alive
            IMOD_DICT.clear()
            network = _load(model)
            network = inc.convert(network, inc_config(network, "QUANTIZE", keys, config))
            _saturate(network, generation)
            yield f"fp8 {config.method_name.lower()}", network


def _selected(network: Network, config: IncConfig) -> list[str]:
    """A pattern for each linear layer that the config would have quantized under vLLM."""
    patterns = []
    for name, module in network.named_modules():
        parent, dot, leaf = name.rpartition(".")
        leaf, kind = _IN_VLLM.get(leaf, (leaf, "ColumnParallelLinear"))
        if isinstance(module, torch.nn.Linear) and config.selects(parent + dot + leaf, kind):
            patterns.append(f"^{name}$")
    if not patterns:
        raise OctavoError("The config selects no linear layer of this model. Check its lists.")
    return patterns


def _saturate(network: Network, generation: str) -> None:
    """On a CPU, INC clips at 448 for either generation."""
    for module in network.modules():
        if quantizer := getattr(module, "quant_input", None):
            most = get_fullscale(quantizer.lp_dtype, INCAcceleratorType[generation.upper()])
            limit = most * float(module._mod_extra_config.scale.inputs[0])
            _change_input(module, _clipper(limit))


def _clipper(limit: float) -> Callable[[Any], Any]:
    return lambda values: values.clamp(-limit, limit)


def _checkpoint_variants(model: Model, fp8: Fp8Scheme, generation: str) -> Variants:
    tensors: dict[str, Any] = {}
    for path in model.source.fetch_weights():
        tensors |= safetensors.torch.load_file(path)
    layers = [name.removesuffix(".weight_scale") for name in tensors if "weight_scale" in name]
    # The plugin fits a range of 448 into Gaudi 2's by halving values and doubling scales.
    factor = 2 if generation == "gaudi2" and not fp8.has_gaudi2_range else 1

    yield "fp8 weights only", _dequantized(model, tensors, layers, 1)
    for aligned in (False, True) if fp8.has_static_scales else (False,):
        network = _dequantized(model, tensors, layers, factor)
        for name in layers:
            if (scale := tensors.get(f"{name}.input_scale")) is not None:
                scale = scale.float().max() * factor
                scale = aligned_scale(scale, generation) if aligned else scale
            _change_input(network.get_submodule(name), _rounder(scale, E4M3_MAX[generation]))
        yield "fp8 aligned scales" if aligned else "fp8 own scales", network
        del network


def aligned_scale(scale: Any, generation: str) -> Any:
    """As the plugin does it: INC's rounding, after widening the scale for Gaudi 2's range."""
    rounding = round_scales_function.ScaleToHwAligned(INCAcceleratorType[generation.upper()])
    return rounding.calc(scale * (E4M3_MAX["gaudi3"] / E4M3_MAX[generation]))


def _rounder(static_scale: Any, most: float) -> Callable[[Any], Any]:
    def round_to_fp8(values: Any) -> Any:
        scale = static_scale
        if scale is None:  # one for each token
            scale = (values.float().abs().amax(-1, keepdim=True) + 1e-8) / most
        rounded = (values.float() / scale).clamp(-most, most).to(torch.float8_e4m3fn)
        return (rounded.float() * scale).to(values.dtype)

    return round_to_fp8


def _dequantized(model: Model, tensors: dict[str, Any], layers: list[str], factor: int) -> Network:
    config = transformers.AutoConfig.from_pretrained(model.source.folder, trust_remote_code=False)
    del config.quantization_config
    state = {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}
    for name in layers:
        values = (tensors[f"{name}.weight"].float() / factor).to(torch.float8_e4m3fn)
        scale = tensors[f"{name}.weight_scale"].float().reshape(-1, 1) * factor
        state[f"{name}.weight"] = (values.float() * scale).bfloat16()
    architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    network = architecture.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.bfloat16
    )
    network.stored_bytes = sum(tensor.nbytes for tensor in tensors.values())
    return network
