"""Stands in for a card and Intel's bridge to it, so that the real plugin runs on a CPU.

Tensors for "hpu" stay on the CPU. The plugin has plain torch for all but two of a Llama's kernels.
"""

import contextlib
import os
import sys
import types
from unittest import mock

import torch
import torch._dynamo
import torch.distributed
import torch.utils._device


def _on_cpu(value):
    is_card = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "hpu"
    return torch.device("cpu") if is_card else value


class _CardIsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = {key: _on_cpu(value) for key, value in (options or {}).items()}
        if options.get("pin_memory"):
            options["pin_memory"] = False
        # Padding has the index -1, which a card allows.
        if function in (torch.Tensor.index_select, torch.Tensor.index_copy_):
            values, axis, indices, *rest = arguments
            arguments = values, axis, indices % values.shape[axis], *rest
        if function is torch.nn.functional.embedding:
            arguments = arguments[0].clamp(min=0), *arguments[1:]
        if function is not torch.device:
            arguments = map(_on_cpu, arguments)
        return function(*arguments, **options)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, _on_cpu(device))


def _rms_norm(values, weight, epsilon):
    return torch.nn.functional.rms_norm(values, weight.shape, weight, epsilon)


def _rotate(values, cos, sin, *_):
    first, second = values.chunk(2, dim=-1)
    return values * cos + torch.cat((-second, first), dim=-1) * sin


def _module(name, **content):
    sys.modules[f"{__name__}.{name}"] = module = types.ModuleType(name)
    vars(module).update(content)
    parent, _, leaf = f"{__name__}.{name}".rpartition(".")
    setattr(sys.modules[parent], leaf, module)
    return module


def _nothing(*_, **__):
    return contextlib.nullcontext()


def _prepare_inc():
    """The plugin calls this before it uses INC, which looks for its modules only on a card."""
    from neural_compressor.torch.algorithms.fp8_quant._core import patching_common
    from neural_compressor.torch.algorithms.fp8_quant._quant_common.quant_config import Fp8cfg

    patching_common.mod_default_dict.update(patching_common._mod_default_dict)
    patching_common.mod_types.update(patching_common._mod_types)
    parse = Fp8cfg.parse
    Fp8cfg.parse = lambda keys: parse(keys | {"use_qdq": True})  # the one key that a CPU needs


sys.path.append(os.environ["INC_FOLDER"])  # the plugin imports INC along with its model runner
_module("core", mark_step=_nothing, hpu_inference_set_env=_prepare_inc, hpu_initialize=_nothing)
_module("utils")
_module("utils.internal", is_lazy=lambda: False)
_generations = types.SimpleNamespace(synDeviceGaudi2=2, synDeviceGaudi3=3)
_module("utils.experimental", synDeviceType=_generations, _get_device_type=lambda: 2)
_module("internal")
_module("internal.bridge_config", env_setting=_nothing)
_module("hpex")
_module("hpex.normalization", FusedRMSNorm=types.SimpleNamespace(apply=_rms_norm))
_modes = types.SimpleNamespace(BLOCKWISE=0)
_module("hpex.kernels", apply_rotary_pos_emb=_rotate, RotaryPosEmbeddingMode=_modes)
torch.hpu = _module(
    "hpu",
    Stream=mock.Mock,
    Event=mock.Mock,
    current_stream=_nothing,
    stream=_nothing,
    synchronize=_nothing,
    is_available=lambda: False,
    random=types.SimpleNamespace(manual_seed_all=_nothing),
)

torch.Generator = _Generator
_default_device = torch.utils._device.DeviceContext.__init__
torch.utils._device.DeviceContext.__init__ = lambda self, to: _default_device(self, _on_cpu(to))
torch.distributed.is_backend_available = lambda backend: backend == "gloo"
_CardIsCpu().__enter__()
torch._dynamo.register_backend(lambda graph, _, **__: graph.forward, name="hpu_backend")
# The plugin imports this for every model, and it needs torchvision.
sys.modules["vllm_gaudi.models.llama4"] = mock.Mock(is_hpu_llama4_model=lambda _: False)
