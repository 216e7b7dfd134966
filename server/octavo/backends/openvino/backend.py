"""Plans and loads the `openvino` back end."""

import logging

import openvino as ov

from octavo.backends.openvino.executor import CacheLayout, OpenVinoExecutor
from octavo.backends.openvino.graph import check_pageable, make_paged
from octavo.backends.openvino.runtime import Runtime
from octavo.backends.paged import Loaded, PagedBackend
from octavo.backends.plan import Plan
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.description import Model

log = logging.getLogger(__name__)

_VALUE_BYTES = {"auto": 2, "u8": 1.2, "f16": 2, "bf16": 2, "f32": 4}  # u8 with its scales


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
        check_pageable(model.description.config)
        self._runtime = runtime = Runtime(settings, model, self.threads)
        config, cache = model.description.config, settings.kv_cache_dtype
        heads = config["num_attention_heads"] or 1
        head_size = config.get("head_dim") or (config["hidden_size"] or 1) // heads
        values = (
            2 * (config["num_hidden_layers"] or 1) * (config.get("num_key_value_heads") or heads)
        )
        estimate = self.plan_resources(
            runtime.weight_bytes, int(values * head_size * _VALUE_BYTES[cache]), 32
        )
        usual = "as the IR asks: f16 in an export of ours"
        reasons = {"KV cache": usual if cache == "auto" else f"{cache} (from --kv-cache-dtype)"}
        self.plan = Plan(runtime.weights, cache, runtime.reasons | reasons | estimate.reasons)

    def load(self) -> Loaded:
        runtime = self._runtime
        compiled = runtime.compile(lambda graph: make_paged(graph, self.model.description.config))
        layout, weight_bytes = CacheLayout(compiled), runtime.weight_bytes
        if self.settings.kv_cache_dtype not in ("auto", layout.dtype):
            raise OctavoError(
                f"On this {runtime.device}, OpenVINO turns --kv-cache-dtype "
                f"{self.settings.kv_cache_dtype} into {layout.dtype}. Ask for that instead."
            )
        token_bytes = -(-layout.block_bytes // layout.block_tokens)
        resources = self.plan_resources(weight_bytes, token_bytes, layout.block_tokens)
        self.plan.kv_cache_dtype = layout.dtype
        log.info("As compiled, the %s cache is %s", layout.dtype, resources.reasons["Cache memory"])
        log.info("As compiled, the context is %s", resources.reasons["Context"])
        executor = OpenVinoExecutor(
            compiled, layout, resources.block_count, resources.max_model_len, runtime.on_cpu
        )
        # Its kernels sum in an order that suits the step, and any narrow format magnifies that.
        is_exact = (
            runtime.on_cpu
            and layout.dtype == "f32"
            and compiled.get_property("INFERENCE_PRECISION_HINT") == ov.Type.f32
            and not compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE")
        )
        return Loaded(executor, resources.max_model_len, weight_bytes, token_bytes, is_exact)
