"""Picks the back end. Each one's libraries are imported only once it is chosen."""

import importlib.util
import pkgutil

from octavo.backends.base import Backend
from octavo.backends.hpu.device import detect_gaudi
from octavo.config.host import inspect_host
from octavo.config.settings import Settings, flag_name
from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.models.description import open_model

_BACKENDS = {
    "cpu": "octavo.backends.cpu.backend:CpuBackend",
    "openvino": "octavo.backends.openvino.backend:OpenVinoBackend",
    "hpu": "octavo.backends.hpu.backend:HpuBackend",
    "vllm": "octavo.backends.vllm.backend:VllmBackend",
}
# The settings that only some back ends can honour.
_ONLY_FOR = {
    ("cpu", "openvino"): ("threads", "speculation", "draft_model"),
    ("openvino",): ("openvino_device", "openvino_properties"),
    ("hpu", "vllm"): ("tensor_parallel_size", "vllm_args", "weights_load_device"),
    ("hpu",): ("gaudi_device", "quant_config", "gaudi_aligned_scales", "gaudi_skip_warmup"),
}


def choose_backend(settings: Settings) -> Backend:
    model = open_model(settings)

    def make(name: str, reason: str) -> Backend:
        backend: Backend = pkgutil.resolve_name(_BACKENDS[name])(settings, model, inspect_host())
        for owners, names in _ONLY_FOR.items():
            if name not in owners and (given := sorted(settings.model_fields_set & set(names))):
                raise OctavoError(
                    f"{flag_name(given[0])} needs --backend {' or '.join(owners)}, not {name}."
                )
        backend.plan.reasons["Back end"] = f"{name}, {backend.plan.reasons['Back end']} ({reason})"
        return backend

    if settings.backend != "auto":
        return make(settings.backend, "from --backend")
    if settings.gaudi_device:
        return make("hpu", "from --gaudi-device")
    # A container for another back end sees its host's cards too.
    if importlib.util.find_spec("vllm_gaudi") and detect_gaudi():
        return make("hpu", "this machine has a card")
    try:
        return make("cpu", "it knows this architecture")
    except UnsupportedModel as refusal:
        return make("openvino", refusal.args[0])
