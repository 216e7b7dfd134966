"""Picks the back end. Each one's libraries are imported only once it is chosen."""

import pkgutil
from typing import Protocol

from octavo.backends.plan import Plan
from octavo.engine.interfaces import Engine
from octavo.host import inspect_host
from octavo.models.description import Model, open_model
from octavo.settings import Settings


class Backend(Protocol):
    """Made from (settings, model, host), which checks the settings and loads no weights."""

    model: Model
    plan: Plan

    def prepare(self) -> None:
        """Download, convert and compile into the cache."""

    def start(self) -> Engine:
        """Prepares first, if need be."""


_BACKENDS = {"cpu": "octavo.backends.cpu.backend:CpuBackend"}


def choose_backend(settings: Settings) -> Backend:
    model = open_model(settings, settings.model, settings.revision)

    def make(name: str, reason: str) -> Backend:
        backend: Backend = pkgutil.resolve_name(_BACKENDS[name])(settings, model, inspect_host())
        backend.plan.reasons["Back end"] = f"{name} ({reason}), {backend.plan.reasons['Back end']}"
        return backend

    if settings.backend != "auto":
        return make(settings.backend, "from --backend")
    return make("cpu", "it knows this architecture")
