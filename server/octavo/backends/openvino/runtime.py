"""OpenVINO as the settings ask for it: a configured device, and the model's IR compiled there."""

import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import openvino as ov

from octavo.backends.openvino import require
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model, unknown_family
from octavo.models.source import OPENVINO_IR, OPENVINO_WEIGHTS, Source, reading
from octavo.models.store import code_digest, ensure_entry

_EXPORTERS = "openvino", "optimum-intel", "nncf", "transformers"
_HAVE_SETTINGS = {"KV_CACHE_PRECISION": "--kv-cache-dtype", "INFERENCE_NUM_THREADS": "--threads"}
_WEIGHT_SHARE = {"auto": 1, "int8": 0.5, "int4": 0.3}  # of a 16-bit checkpoint


class Runtime:
    """Making one checks the settings, and loads no weights."""

    def __init__(self, settings: Settings, model: Model, threads: int) -> None:
        self.settings, self.model, self.threads = settings, model, threads
        self._core, self.device = ov.Core(), settings.openvino_device.upper()
        self.on_cpu = self.device == "CPU"
        self._configure_device()
        if not model.source.is_openvino_ir:
            if not model.description.is_known_to_transformers:
                raise unknown_family(model.source, model.description.config)
            require("optimum", "nncf", "torch")
            self._from_exporter("check", "preflight:check")
        elif settings.weights != "auto":
            raise OctavoError(
                f"{model.source.name} is OpenVINO IR, served as it is. Drop --weights."
            )
        self.weight_bytes = int(model.source.weight_bytes() * _WEIGHT_SHARE[settings.weights])
        self.weights = "checkpoint" if settings.weights == "auto" else settings.weights
        self.reasons = {
            "Back end": f"on {self.device}",
            "Weights": "as the checkpoint"
            if settings.weights == "auto"
            else f"{self.weights} (from --weights)",
        }

    def compile(self, change: Callable[[ov.Model], None] | None = None) -> ov.CompiledModel:
        """Converts the model first, unless that is cached."""
        ir = self._find_ir()
        self.weight_bytes = ir.with_suffix(".bin").stat().st_size
        try:
            graph = self._core.read_model(ir)
            if change:
                change(graph)
            return self._core.compile_model(graph, self.device)
        except RuntimeError as error:
            raise OctavoError(f"OpenVINO cannot load {ir}: {_last_line(error)}") from error

    def _find_ir(self) -> Path:
        source, weights = self.model.source, self.settings.weights
        if source.is_openvino_ir:
            builder = f"{__name__}:copy_ir"
            return (
                ensure_entry(self.settings, source, "openvino-ir", (), builder, source)
                / OPENVINO_IR
            )
        return self._from_exporter(weights, "export:build", weights) / OPENVINO_IR

    def _from_exporter(self, kind: str, builder: str, *arguments: object) -> Path:
        model, modules = self.model, {"export", builder.partition(":")[0]}
        code = code_digest(Path(__file__).with_name(f"{name}.py") for name in modules)
        key = code, model.description_dir.name, [version(name) for name in _EXPORTERS]
        builder = f"{__package__}.{builder}"
        return ensure_entry(
            self.settings, model.source, f"openvino-{kind}", key, builder, model, *arguments
        )

    def _configure_device(self) -> None:
        core, device, settings = self._core, self.device, self.settings
        present = ["CPU"] if self.on_cpu else core.available_devices
        if not any(device in (name, name.partition(".")[0]) for name in present):
            raise OctavoError(
                f"--openvino-device {device} is not here. Present: {', '.join(present)}."
            )
        if settings.threads and not self.on_cpu:
            raise OctavoError(f"--threads has no effect on {device}.")
        access = core.get_property(device, "SUPPORTED_PROPERTIES")
        settable = sorted(
            name for name in access if access[name] == "RW" and name not in _HAVE_SETTINGS
        )
        properties: dict[str, Any] = dict(settings.openvino_properties)
        for name in properties:
            if name not in settable:
                remedy = f"Use {_HAVE_SETTINGS.get(name) or 'one of ' + ', '.join(settable)}."
                raise OctavoError(f"--openvino-properties cannot set {name} on {device}. {remedy}")
        if settings.kv_cache_dtype != "auto" and not self.model.description.pooling:
            properties["KV_CACHE_PRECISION"] = settings.kv_cache_dtype
        if self.on_cpu:
            properties["INFERENCE_NUM_THREADS"] = self.threads
        for name, value in properties.items():
            text = ("YES" if value else "NO") if isinstance(value, bool) else str(value)
            try:
                core.set_property(device, {name: text})
            except RuntimeError as error:
                raise OctavoError(f"OpenVINO refuses {name}={text}: {_last_line(error)}") from error


def copy_ir(folder: Path, source: Source) -> None:
    """OpenVINO maps the weights' file, so an edit to the original would reach a running server."""
    if not (source.folder / OPENVINO_WEIGHTS).exists():
        source.fetch([OPENVINO_WEIGHTS])
    for name in OPENVINO_IR, OPENVINO_WEIGHTS:
        with reading(source.folder / name):
            original = (source.folder / name).open("rb")
        with original, (folder / name).open("wb") as copy:
            shutil.copyfileobj(original, copy)


def _last_line(error: RuntimeError) -> str:
    """OpenVINO puts its source locations first."""
    return str(error).strip().splitlines()[-1]
