"""Plans, prepares and starts the `cpu` back end."""

import logging

from octavo.backends.cpu.architecture import read_architecture
from octavo.backends.cpu.entry import Guarded, Measurements, open_entry
from octavo.backends.cpu.executor import CpuExecutor
from octavo.backends.cpu.forward import CACHE_FORMATS, block_bytes
from octavo.backends.cpu.kernels.layout import BLOCK_TOKENS
from octavo.backends.cpu.kernels.step import run_step
from octavo.backends.plan import Plan, Resources, choose_format, plan_resources
from octavo.engine.assembly import assemble_engine
from octavo.engine.interfaces import Engine
from octavo.host import Host
from octavo.models.description import Model
from octavo.settings import Settings
from octavo.simd.compiler import cache_machine_code
from octavo.simd.target import TARGET

log = logging.getLogger(__name__)

_STEP_TOKENS = 192
_GUARDED = "the default; layers that it would harm stay in bf16"


class CpuBackend:
    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        self.model, self._settings, self._host = model, settings, host
        self._arch = read_architecture(model.description.config)
        self._weights = choose_format(settings, "weights", "cpu", ("int8", "bf16"))
        cache = choose_format(settings, "kv_cache_dtype", "cpu", (*CACHE_FORMATS, "fp8"))
        self._cache = "fp8_e4m3" if cache in ("auto", "fp8") else cache
        weights = "int8" if self._weights == "auto" else self._weights
        resources = self._plan_resources([self._cache] * self._arch.layers)
        reasons = {
            "Back end": f"with {TARGET.name} kernels",
            "Weights": f"{weights} ({_GUARDED if self._weights == 'auto' else 'from --weights'})",
            "KV cache": f"{self._cache} ({_GUARDED if cache == 'auto' else 'from --kv-cache-dtype'})",
        }
        self.plan = Plan("cpu", weights, self._cache, reasons | resources.reasons)

    def prepare(self) -> None:
        self.start().shutdown()  # which compiles whatever the entry's builder did not

    def start(self) -> Engine:
        settings, arch = self._settings, self._arch
        threads = settings.threads or self._host.cores
        weights, measured = open_entry(settings, self.model, arch, self._weights, threads)
        formats = self._settle_cache(measured)
        resources = self._plan_resources(formats)
        if resources.reasons["Context"] != self.plan.reasons["Context"]:
            log.warning(
                "With those layers in bf16, the context is %s", resources.reasons["Context"]
            )
        step_tokens = settings.max_num_batched_tokens or _STEP_TOKENS
        cache_machine_code(settings.cache_dir, run_step)
        executor = CpuExecutor(
            arch,
            weights,
            formats,
            block_count=resources.cache_bytes // block_bytes(arch, formats),
            threads=threads,
            max_rows=step_tokens,
        )
        return assemble_engine(executor, settings, self.model, resources.max_model_len, step_tokens)

    def _settle_cache(self, measured: Measurements) -> list[str]:
        """Each layer's cache format. Logs what the formats were measured to cost."""
        is_auto = self._settings.kv_cache_dtype == "auto"
        cache = measured.auto_cache if is_auto else Guarded([], measured.cache_kl[self._cache])
        for name, guarded in (
            (f"{self.plan.weights} weights", measured.weights),
            (f"{self._cache} cache", cache),
        ):
            kept = f", with layers {guarded.bf16_layers} in bf16" if guarded.bf16_layers else ""
            log.info("Measured cost of %s%s: KL %.4f", name, kept, guarded.kl)
        layers = range(self._arch.layers)
        return ["bf16" if layer in cache.bf16_layers else self._cache for layer in layers]

    def _plan_resources(self, cache_formats: list[str]) -> Resources:
        return plan_resources(
            self._settings,
            self._host,
            context_tokens=self.model.description.context_tokens,
            weight_bytes=self._arch.matrix_values * (2 if self._weights == "bf16" else 1),
            token_bytes=block_bytes(self._arch, cache_formats) // BLOCK_TOKENS,
            block_tokens=BLOCK_TOKENS,
        )
