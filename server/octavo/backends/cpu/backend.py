"""Plans and loads the `cpu` back end."""

import logging

from octavo.backends.cpu.architecture import read_architecture
from octavo.backends.cpu.entry import Guarded, Measurements, open_entry
from octavo.backends.cpu.executor import CpuExecutor
from octavo.backends.cpu.forward import CACHE_FORMATS, block_bytes
from octavo.backends.cpu.kernels.layout import BLOCK_TOKENS
from octavo.backends.cpu.kernels.step import run_step
from octavo.backends.paged import Loaded, PagedBackend
from octavo.backends.plan import Plan, Resources
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.description import Model
from octavo.models.source import OPENVINO_IR
from octavo.simd.compiler import cache_machine_code
from octavo.simd.target import TARGET

log = logging.getLogger(__name__)

_GUARDED = "the default; layers that it would harm stay in bf16"


class CpuBackend(PagedBackend):
    name = "cpu"
    weight_formats = "int8", "bf16"
    cache_formats = tuple(CACHE_FORMATS)
    unquantized = {"weights": "bf16", "kv_cache_dtype": "bf16"}
    usual_step_tokens = 192

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        if (model.source.folder / OPENVINO_IR).exists():
            raise UnsupportedModel("the model is OpenVINO IR")
        self._arch = read_architecture(model.description.config)
        super().__init__(settings, model, host)
        weights, cache = settings.weights, settings.kv_cache_dtype
        self.plan = plan = Plan(
            "int8" if weights == "auto" else weights, "fp8_e4m3" if cache == "auto" else cache, {}
        )
        weights_reason = _GUARDED if weights == "auto" else "from --weights"
        cache_reason = _GUARDED if cache == "auto" else "from --kv-cache-dtype"
        self._hoped = self._plan_resources([plan.kv_cache_dtype] * self._arch.layers)
        plan.reasons = {
            "Back end": f"with {TARGET.name} kernels",
            "Weights": f"{plan.weights} ({weights_reason})",
            "KV cache": f"{plan.kv_cache_dtype} ({cache_reason})",
            **self._hoped.reasons,
        }

    def load(self) -> Loaded:
        settings, arch = self.settings, self._arch
        weights, measured = open_entry(settings, self.model, arch, self.threads)
        formats = self._settle_cache(measured)
        resources = self._plan_resources(formats)
        if not self._block_count and resources.max_model_len < self._hoped.max_model_len:
            log.warning(
                "With those layers in bf16, the context is %s", resources.reasons["Context"]
            )
        cache_machine_code(settings.cache_dir, run_step)
        executor = CpuExecutor(
            arch,
            weights,
            formats,
            block_count=resources.block_count,
            threads=self.threads,
            max_rows=self.step_tokens,
        )
        token_bytes = block_bytes(arch, formats) // BLOCK_TOKENS
        return Loaded(executor, resources.max_model_len, weights.matrix_bytes(), token_bytes)

    def _settle_cache(self, measured: Measurements) -> list[str]:
        """Each layer's cache format. Logs what the formats were measured to cost."""
        name, is_auto = self.plan.kv_cache_dtype, self.settings.kv_cache_dtype == "auto"
        cache = measured.auto_cache if is_auto else Guarded([], measured.cache_kl[name])
        for subject, guarded in (
            (f"{self.plan.weights} weights", measured.weights),
            (f"{name} cache", cache),
        ):
            kept = f", with layers {guarded.bf16_layers} in bf16" if guarded.bf16_layers else ""
            log.info("Measured cost of %s%s: KL %.4f", subject, kept, guarded.kl)
        return [
            "bf16" if layer in cache.bf16_layers else name for layer in range(self._arch.layers)
        ]

    def _plan_resources(self, cache_formats: list[str]) -> Resources:
        weight_bytes = self._arch.matrix_values * (2 if self.plan.weights == "bf16" else 1)
        token_bytes = block_bytes(self._arch, cache_formats) // BLOCK_TOKENS
        return self.plan_resources(weight_bytes, token_bytes, BLOCK_TOKENS)
