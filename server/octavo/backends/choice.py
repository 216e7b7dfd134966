"""Picks the back end. Each one's libraries are imported only once it is chosen."""

import importlib.util
import pkgutil
import sys
from dataclasses import replace

from octavo.backends.base import Backend
from octavo.backends.hpu.device import detect_gaudi
from octavo.config.foreign_flags import GPU_MEMORY_HINT
from octavo.config.host import inspect_host
from octavo.config.loading import listing
from octavo.config.settings import Settings, flag_name
from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.models.description import Model, open_model

_ENGINE_SETTINGS = {"threads", "speculation", "draft_model"}
_VLLM_SETTINGS = {
    "tensor_parallel_size",
    "gpu_memory_utilization",
    "weights_load_device",
    "vllm_args",
}
_OPENVINO_SETTINGS = {"openvino_device", "openvino_properties"}
_GAUDI_SETTINGS = {"gaudi_device", "quant_config", "gaudi_aligned_scales", "gaudi_skip_warmup"}
# Each back end's class, and what it honours beyond the settings and request fields that all do.
_BACKENDS = {
    "cpu": ("CpuBackend", _ENGINE_SETTINGS),
    "openvino": ("OpenVinoBackend", _ENGINE_SETTINGS | _OPENVINO_SETTINGS),
    "hpu": ("HpuBackend", _VLLM_SETTINGS | _GAUDI_SETTINGS),
    "vllm": ("VllmBackend", _VLLM_SETTINGS),
}

_POOLING_BACKENDS = {
    "cpu": "cpu.pooling.backend:CpuPoolingBackend",
    "openvino": "openvino.pooling:OpenVinoPoolingBackend",
}


def _refuse_unhonoured(settings: Settings, backend: str) -> None:
    refusals = []
    for setting in sorted(settings.model_fields_set):
        if setting == "tensor_parallel_size" and settings.tensor_parallel_size == 1:
            continue
        owners = [name for name, (_, honoured) in _BACKENDS.items() if setting in honoured]
        if owners and backend not in owners:
            refusal = f"{flag_name(setting)} needs --backend {' or '.join(owners)}, not {backend}."
            hint = f" {GPU_MEMORY_HINT}" if setting == "gpu_memory_utilization" else ""
            refusals.append(refusal + hint)
    if refusals:
        raise OctavoError(listing(refusals))


def _class_path(backend: str, model: Model) -> str:
    if not model.description.pooling:
        return f"{backend}.backend:{_BACKENDS[backend][0]}"
    if backend not in _POOLING_BACKENDS:
        raise OctavoError(
            f"The {backend} back end only generates text, and {model.source.name} is an embedding "
            f"or rerank model. Give it --backend {' or '.join(_POOLING_BACKENDS)}."
        )
    return _POOLING_BACKENDS[backend]


def choose_backend(settings: Settings, may_read_from_disk: bool = False) -> Backend:
    """`cpu` maps its weights, so if it `may_read_from_disk`, they need not fit in memory."""
    model = open_model(settings)
    context = model.description.context_tokens
    if (
        context
        and "max_model_len" in (settings.shared or ())
        and (settings.max_model_len or 0) > context
    ):
        settings = settings.model_copy(update={"max_model_len": None})  # meant for a longer model

    def make(name: str, reason: str) -> Backend:
        kind = pkgutil.resolve_name(f"octavo.backends.{_class_path(name, model)}")
        host = inspect_host(budget_bytes=settings.memory_budget)
        if may_read_from_disk and name == "cpu":
            host = replace(host, memory_bytes=sys.maxsize)
        backend: Backend = kind(settings, model, host)
        _refuse_unhonoured(settings, name)
        backend.plan.reasons["Back end"] = f"{name}, {backend.plan.reasons['Back end']} ({reason})"
        return backend

    if settings.backend != "auto":
        return make(settings.backend, "from --backend")
    generates = not model.description.pooling  # the others run on the CPU beside a card
    if generates and settings.gaudi_device:
        return make("hpu", "from --gaudi-device")
    # A container for another back end sees its host's cards too.
    if generates and importlib.util.find_spec("vllm_gaudi") and detect_gaudi():
        return make("hpu", "this machine has a card")
    try:
        return make("cpu", "it knows this architecture")
    except UnsupportedModel as refusal:
        reason = refusal.args[0]
    try:
        return make("openvino", reason)
    except OctavoError as error:
        raise OctavoError(f"{error} (It is not on cpu because {reason}.)") from error
