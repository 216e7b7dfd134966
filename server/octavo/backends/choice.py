"""Picks the back end. Each one's libraries are imported only once it is chosen."""

import pkgutil

from octavo.backends.base import Backend
from octavo.errors import OctavoError, UnsupportedModel
from octavo.host import inspect_host
from octavo.models.description import open_model
from octavo.settings import Settings, flag_name

_BACKENDS = {
    "cpu": "octavo.backends.cpu.backend:CpuBackend",
    "openvino": "octavo.backends.openvino.backend:OpenVinoBackend",
}


def choose_backend(settings: Settings) -> Backend:
    model = open_model(settings)

    def make(name: str, reason: str) -> Backend:
        backend: Backend = pkgutil.resolve_name(_BACKENDS[name])(settings, model, inspect_host())
        for setting in settings.model_fields_set:  # a back end's own settings start with its name
            if (owner := setting.partition("_")[0]) in _BACKENDS and owner != name:
                raise OctavoError(f"{flag_name(setting)} needs --backend {owner}, not {name}.")
        backend.plan.reasons["Back end"] = f"{name}, {backend.plan.reasons['Back end']} ({reason})"
        return backend

    if settings.backend != "auto":
        return make(settings.backend, "from --backend")
    try:
        return make("cpu", "it knows this architecture")
    except UnsupportedModel as refusal:
        return make("openvino", refusal.args[0])
