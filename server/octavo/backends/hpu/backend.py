"""vLLM's back end with Gaudi's arguments, once the preflight has passed."""

import importlib.util
import math
import os
from pathlib import Path

from octavo.backends.hpu import arguments, preflight, warm_up
from octavo.backends.hpu.checkpoint import weights_on_disk
from octavo.backends.hpu.device import detect_gaudi
from octavo.backends.hpu.inc_config import IncConfig, read_config
from octavo.backends.hpu.layout import Layout
from octavo.backends.hpu.options import (
    MeasuringSettings,
    check_alignment,
    config_path_of,
    generation_of,
)
from octavo.backends.plan import wanted_context
from octavo.backends.vllm.backend import VllmBackend
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.engine.interfaces import Engine
from octavo.models.description import Model
from octavo.models.formats.quantization import read_quantization

_CACHE_FORMATS = {"fp8_inc": "fp8_inc", "bf16": "auto"}  # by vLLM's names
_TRUE = "true", "t", "1", "yes", "y", "on"  # as the plugin reads its switches
# Graphs are compiled in the warm-up, or else by the first request of each shape.
_STEP_TIMEOUT_S = 600
_COLD_STEP_TIMEOUT_S = 1800


class HpuBackend(VllmBackend):
    name = "hpu"
    usual_cache = "vLLM's choice"

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        super().__init__(settings, model, host)
        arguments.check_arguments(self.arguments)
        self.generation, self.layout = generation_of(settings), Layout.of(self.arguments)
        self.arguments = arguments.DEFAULTS | self.arguments | arguments.FIXED
        self.plan.reasons["Back end"] = f"{self.generation}, {self.plan.reasons['Back end']}"
        self._quantization = read_quantization(model.description.config)
        self._measured: tuple[IncConfig, Path] | None = None
        check_alignment(settings, self._quantization.fp8)
        if path := config_path_of(settings):
            self._plan_inc(read_config(path), path)
        else:
            self._plan_checkpoint()
        self._plan_warm_up()
        self._plan_graph_cache()

    def _plan_inc(self, config: IncConfig, path: Path) -> None:
        if (fp8 := self._quantization.fp8) and fp8.strategy == "tensor":
            raise OctavoError(
                f"{self.settings.model} is in FP8 already and needs no calibration. "
                "Serve it without --quant-config and QUANT_CONFIG."
            )
        self.environment["QUANT_CONFIG"] = str(path)
        if isinstance(self.settings, MeasuringSettings):
            self._set_weights("bf16", "measuring their ranges with INC")
            self._set_cache("bf16", "while measuring")
            return
        if config.mode != "QUANTIZE":
            raise OctavoError(
                f"{path}: mode is {config.mode}, but serving needs QUANTIZE. "
                "`octavo calibrate` measures, and writes a config for serving."
            )
        preflight.check_method(config, self.generation)
        preflight.check_environment(config, os.environ)
        if not self._quantization.method:  # vLLM refuses a method other than the checkpoint's
            self.arguments["quantization"] = "inc"
        self._set_weights("fp8", f"by INC, {config.method_name.lower()}, from {path}")
        if config.quantizes_cache:
            self._set_cache("fp8_inc", "INC quantizes it")
        else:
            self._set_cache("bf16", "the config leaves it out")
        self._measured = (config, path) if config.needs_measurements else None
        self._check_files()

    def _plan_checkpoint(self) -> None:
        method, fp8 = self._quantization.method, self._quantization.fp8
        if fp8:
            aligned = self._switch("HPU_ALIGNED_SCALE", self.settings.gaudi_aligned_scales)
            scales = "scales aligned to the hardware" if aligned else "its own scales"
            self._set_weights("fp8", f"a {method} checkpoint, with {scales}")
        elif method:
            self._set_weights("checkpoint", f"quantized by {method}")
        else:
            self._set_weights("bf16", "no INC config was given; `octavo calibrate` leads to FP8")
        if fp8 and fp8.has_cache_scales:
            self._set_cache("fp8_inc", "the checkpoint has scales for it")
        else:
            self._set_cache("bf16", "there are no scales for it")

    def _set_weights(self, name: str, reason: str) -> None:
        self.plan.weights, self.plan.reasons["Weights"] = name, f"{name} ({reason})"

    def _set_cache(self, name: str, reason: str) -> None:
        """The cache's format follows from the scales, so a setting can only confirm it."""
        if (asked := self.settings.kv_cache_dtype) not in ("auto", name):
            raise OctavoError(
                f"The hpu back end cannot use --kv-cache-dtype {asked}: the cache is {name} "
                f"({reason}). Drop the setting; INC's config or the checkpoint decides."
            )
        self.arguments["kv_cache_dtype"] = _CACHE_FORMATS[name]
        self.plan.kv_cache_dtype, self.plan.reasons["KV cache"] = name, f"{name} ({reason})"

    def _plan_warm_up(self) -> None:
        skip = self._switch("VLLM_SKIP_WARMUP", self.settings.gaudi_skip_warmup)
        if "stall_timeout" not in self.settings.model_fields_set:
            self.stall_timeout = _COLD_STEP_TIMEOUT_S if skip else _STEP_TIMEOUT_S
        for name, seconds in (
            ("VLLM_ENGINE_READY_TIMEOUT_S", math.ceil(self.settings.start_timeout)),
            ("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", math.ceil(self.stall_timeout)),
        ):
            self.environment[name] = os.environ.get(name, str(seconds))
        context = wanted_context(self.settings, self.model.description.context_tokens)
        if context < (block_tokens := self.arguments["block_size"]):
            raise OctavoError(
                f"On Gaudi, --max-model-len must be at least {block_tokens}, a block."
            )
        cost = "skipped, so early requests compile" if skip else warm_up.cost_of(context)
        self.plan.reasons["Warm-up"] = f"{cost}; a step may take {self.stall_timeout:g} s"

    def _plan_graph_cache(self) -> None:
        if isinstance(self.settings, MeasuringSettings):
            return
        path = config_path_of(self.settings)
        formats = self.plan.weights, self.plan.kv_cache_dtype, path and path.read_bytes()
        key = self.settings.model, self.generation, self.layout, formats
        value, self.plan.reasons["Graphs"] = warm_up.graph_cache(self.settings.cache_dir, key)
        if value:
            self.environment[warm_up.GRAPH_CACHE_VARIABLE] = value

    def _switch(self, variable: str, setting: bool) -> bool:
        """On, if either our setting or the plugin's own variable says so."""
        is_on = setting or os.environ.get(variable, "").lower() in _TRUE
        self.environment[variable] = str(is_on).lower()
        return is_on

    def _check_files(self) -> None:
        if self._measured:
            self.plan.reasons |= preflight.check_files(
                *self._measured, self.model, self.generation, self.layout
            )

    def prepare(self) -> None:
        were_compared = weights_on_disk(self.model)
        super().prepare()
        if not were_compared:
            self._check_files()

    def start(self) -> Engine:
        if (found := detect_gaudi()) not in (None, self.generation):
            raise OctavoError(f"--gaudi-device is {self.generation}, but the card is a {found}.")
        if not importlib.util.find_spec("vllm_gaudi"):
            raise OctavoError(
                "The hpu back end needs vLLM and its vllm-gaudi plugin, which is not installed. "
                "Run Octavo in the image that Dockerfile.hpu builds."
            )
        self.prepare()
        return super().start()
