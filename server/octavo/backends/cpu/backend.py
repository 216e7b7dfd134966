"""Plans and loads the `cpu` back end."""

import logging

from octavo.backends.cpu.cache_layout import CacheLayout
from octavo.backends.cpu.entry import AUTO_CACHES, Measurements, open_entry
from octavo.backends.cpu.executor import CpuExecutor
from octavo.backends.cpu.kernel_checks import checks_for
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS, CACHE_FORMATS
from octavo.backends.cpu.kernels.projection import BAND_ROWS
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.recipes import recipes
from octavo.backends.paged import Loaded, PagedBackend
from octavo.backends.plan import Plan, Resources
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import UnsupportedModel
from octavo.engine.clock import WeightReads
from octavo.models.description import Model
from octavo.models.families import read_spec
from octavo.models.formats.quantization import read_decoder
from octavo.models.spec import Moe
from octavo.simd.kernel_cache import expected_instruction_set, load_kernels

log = logging.getLogger(__name__)

_AUTO_WEIGHTS = "the default; layers that it would harm stay in bf16"
_AUTO_CACHE = "the default; a model that it would harm gets int8, and some layers perhaps bf16"
_DENSE_STEP_TOKENS, _MOST_STEP_TOKENS = 192, 1024


class CpuBackend(PagedBackend):
    name = "cpu"
    weight_formats = "int8", "bf16"
    cache_formats = tuple(CACHE_FORMATS)
    unquantized = {"weights": "bf16", "kv_cache_dtype": "bf16"}

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        if model.source.is_openvino_ir:
            raise UnsupportedModel("the model is OpenVINO IR")
        if not model.description.is_known_to_transformers:  # so its config has no defaults
            raise UnsupportedModel(f"transformers has no {model.description.config['model_type']}")
        self._spec = spec = read_spec(model.description.config, settings.max_model_len)
        read_decoder(model.description.config)
        weights, cache = settings.weights, settings.kv_cache_dtype
        self._reads = self._weight_reads(2 if weights == "bf16" else 1)
        # So that each expert gets a whole band of rows for the weights that it reads.
        rows = int(BAND_ROWS / self._reads.active_share)
        self.usual_step_tokens = min(max(_DENSE_STEP_TOKENS, rows), _MOST_STEP_TOKENS)
        super().__init__(settings, model, host)

        self.plan = plan = Plan(
            "int8" if weights == "auto" else weights,
            AUTO_CACHES[0] if cache == "auto" else cache,
            {},
        )
        weights_reason = _AUTO_WEIGHTS if weights == "auto" else "from --weights"
        cache_reason = _AUTO_CACHE if cache == "auto" else "from --kv-cache-dtype"
        weight_bytes = self._reads.total_bytes + 2 * spec.vocab_size * spec.hidden_size
        kernels = expected_instruction_set(settings.cache_dir, checks_for(spec))
        plan.reasons = {
            "Back end": f"with {kernels.name} kernels",
            "Weights": f"{plan.weights} ({weights_reason})",
            "KV cache": f"{plan.kv_cache_dtype} ({cache_reason})",
            **self._plan_resources(weight_bytes, self._cache_layout([])).reasons,
        }

    def load(self) -> Loaded:
        settings, spec = self.settings, self._spec
        kernels = load_kernels(settings.cache_dir, checks_for(spec))
        weights, measured = open_entry(settings, self.model, spec, self.threads)
        bf16_cache = []
        if settings.kv_cache_dtype == "auto":
            self.plan.kv_cache_dtype, bf16_cache = measured.auto_cache, measured.bf16_cache
        self._log_cost(measured, bf16_cache)
        layout = self._cache_layout(bf16_cache)
        resources = self._plan_resources(weights.total_bytes, layout)
        workspace = Workspace(kernels, self.threads, self.step_tokens)
        return Loaded(
            CpuExecutor(spec, weights, layout, resources.block_count, workspace),
            resources.max_model_len,
            weights.matrix_bytes,
            layout.token_bytes,
            weight_reads=self._reads,
        )

    def _weight_reads(self, value_bytes: int) -> WeightReads:
        sizes = {False: 0, True: 0}  # of dense matrices, and of experts'
        for stage in self._spec.stages:
            for recipe in recipes(stage).values():
                sizes[bool(recipe.experts)] += recipe.size * (
                    2 if recipe.is_router else value_bytes
                )
        shares = [m.top_k / m.experts for m in self._spec.modules if isinstance(m, Moe)]
        return WeightReads(sizes[False], sizes[True], min(shares, default=1))

    def _cache_layout(self, bf16_layers: list[int]) -> CacheLayout:
        layers, usual = self._spec.layers, self.plan.kv_cache_dtype
        return CacheLayout(
            layers, ["bf16" if n in bf16_layers else usual for n in range(len(layers))]
        )

    def _plan_resources(self, weight_bytes: int, layout: CacheLayout) -> Resources:
        return self.plan_resources(
            weight_bytes, layout.token_bytes, BLOCK_TOKENS, layout.groups, layout.recurrent
        )

    def _log_cost(self, measured: Measurements, bf16_cache: list[int]) -> None:
        def spared(layers: list[int]) -> str:
            return f" (layers {layers} in bf16)" if layers else ""

        log.info(
            "Measured cost of %s weights%s and the %s cache%s: KL %.4f",
            self.plan.weights,
            spared(measured.bf16_weights),
            self.plan.kv_cache_dtype,
            spared(bf16_cache),
            measured.kl[self.settings.kv_cache_dtype],
        )
