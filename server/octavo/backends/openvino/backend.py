"""Plans and loads the `openvino` back end."""

import logging
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import openvino as ov

from octavo.backends.openvino import require
from octavo.backends.openvino.executor import CacheLayout, OpenVinoExecutor
from octavo.backends.openvino.graph import make_paged
from octavo.backends.paged import Loaded, PagedBackend
from octavo.backends.plan import Plan
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model, unknown_family
from octavo.models.source import OPENVINO_IR, OPENVINO_WEIGHTS, Source, reading
from octavo.models.store import code_digest, ensure_entry

log = logging.getLogger(__name__)

_EXPORTERS = "openvino", "optimum-intel", "nncf", "transformers"
_HAVE_SETTINGS = {"KV_CACHE_PRECISION": "--kv-cache-dtype", "INFERENCE_NUM_THREADS": "--threads"}
_VALUE_BYTES = {"auto": 2, "u8": 1.2, "f16": 2, "bf16": 2, "f32": 4}  # u8 with its scales
_WEIGHT_SHARE = {"auto": 1, "int8": 0.5, "int4": 0.3}  # of a 16-bit checkpoint


class OpenVinoBackend(PagedBackend):
    name = "openvino"
    weight_formats = "int8", "int4"
    cache_formats = "u8", "f16", "bf16", "f32"
    unquantized = {
        "weights": "auto",
        "kv_cache_dtype": "f32",
        "openvino_properties": {
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        },
    }
    usual_step_tokens = 256

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        self._core, self._device = ov.Core(), settings.openvino_device.upper()
        self._on_cpu = self._device == "CPU"
        self._configure_device()
        if not model.source.is_openvino_ir:
            if not model.description.is_known_to_transformers:
                raise unknown_family(model.source, model.description.config)
            require("optimum", "nncf", "torch")
        elif settings.weights != "auto":
            raise OctavoError(
                f"{model.source.name} is OpenVINO IR, served as it is. Drop --weights."
            )

        config, cache = model.description.config, settings.kv_cache_dtype
        heads = config["num_attention_heads"] or 1
        head_size = config.get("head_dim") or (config["hidden_size"] or 1) // heads
        values = (
            2 * (config["num_hidden_layers"] or 1) * (config.get("num_key_value_heads") or heads)
        )
        weight_bytes = model.source.weight_bytes() * _WEIGHT_SHARE[settings.weights]
        estimate = self.plan_resources(
            int(weight_bytes), int(values * head_size * _VALUE_BYTES[cache]), 32
        )
        weights = "checkpoint" if settings.weights == "auto" else settings.weights
        reasons = {
            "Back end": f"on {self._device}",
            "Weights": "as the checkpoint"
            if weights == "checkpoint"
            else f"{weights} (from --weights)",
            "KV cache": "as the IR asks: f16 in an export of ours"
            if cache == "auto"
            else f"{cache} (from --kv-cache-dtype)",
        }
        self.plan = Plan(weights, cache, reasons | estimate.reasons)

    def load(self) -> Loaded:
        ir = self._find_ir()
        try:
            graph = self._core.read_model(ir)
            make_paged(graph, self.model.description.config)
            compiled = self._core.compile_model(graph, self._device)
        except RuntimeError as error:
            raise OctavoError(f"OpenVINO cannot load {ir}: {_last_line(error)}") from error
        layout, weight_bytes = CacheLayout(compiled), ir.with_suffix(".bin").stat().st_size
        if self.settings.kv_cache_dtype not in ("auto", layout.dtype):
            raise OctavoError(
                f"On this {self._device}, OpenVINO turns --kv-cache-dtype "
                f"{self.settings.kv_cache_dtype} into {layout.dtype}. Ask for that instead."
            )
        token_bytes = -(-layout.block_bytes // layout.block_tokens)
        resources = self.plan_resources(weight_bytes, token_bytes, layout.block_tokens)
        self.plan.kv_cache_dtype = layout.dtype
        log.info("As compiled, the %s cache is %s", layout.dtype, resources.reasons["Cache memory"])
        log.info("As compiled, the context is %s", resources.reasons["Context"])
        executor = OpenVinoExecutor(
            compiled, layout, resources.block_count, resources.max_model_len, self._on_cpu
        )
        # Its kernels sum in an order that suits the step, and any narrow format magnifies that.
        is_exact = (
            self._on_cpu
            and layout.dtype == "f32"
            and compiled.get_property("INFERENCE_PRECISION_HINT") == ov.Type.f32
            and not compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")
        )
        return Loaded(executor, resources.max_model_len, weight_bytes, token_bytes, is_exact)

    def _find_ir(self) -> Path:
        source, weights = self.model.source, self.settings.weights
        if source.is_openvino_ir:
            builder = f"{__name__}:copy_ir"
            return (
                ensure_entry(self.settings, source, "openvino-ir", (), builder, source)
                / OPENVINO_IR
            )
        code = code_digest([Path(__file__).with_name("export.py")])
        key = weights, code, [version(name) for name in _EXPORTERS]
        builder = "octavo.backends.openvino.export:build"
        folder = ensure_entry(
            self.settings, source, f"openvino-{weights}", key, builder, self.model, weights
        )
        return folder / OPENVINO_IR

    def _configure_device(self) -> None:
        core, device, settings = self._core, self._device, self.settings
        present = ["CPU"] if self._on_cpu else core.available_devices
        if not any(device in (name, name.partition(".")[0]) for name in present):
            raise OctavoError(
                f"--openvino-device {device} is not here. Present: {', '.join(present)}."
            )
        if settings.threads and not self._on_cpu:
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
        if settings.kv_cache_dtype != "auto":
            properties["KV_CACHE_PRECISION"] = settings.kv_cache_dtype
        if self._on_cpu:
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
