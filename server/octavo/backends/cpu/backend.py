"""Plans and loads the `cpu` back end."""

import contextlib
import logging

from octavo.backends.cpu.cache_layout import CacheLayout
from octavo.backends.cpu.entry import AUTO_CACHE, Measurements, open_entry
from octavo.backends.cpu.executor import CpuExecutor
from octavo.backends.cpu.kernels.layout import IMPORTED, INT8
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS, CACHE_FORMATS
from octavo.backends.cpu.kernels.projection import BAND_ROWS
from octavo.backends.cpu.numa import interleave_memory
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.recipes import recipes
from octavo.backends.cpu.weight_formats import CODE_BITS, STORED, WEIGHT_BITS, checks_with
from octavo.backends.cpu.weights import Weights
from octavo.backends.paged import Loaded, PagedBackend
from octavo.backends.plan import Plan, Resources, size_text
from octavo.config.host import Host
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.engine.clock import WeightReads
from octavo.models.description import Model
from octavo.models.families import read_spec
from octavo.models.formats.quantization import check_readable, read_quantization
from octavo.models.spec import Moe
from octavo.simd.kernel_cache import expected_instruction_set, load_kernels

log = logging.getLogger(__name__)

_DEFAULT = "the default; layers that it would harm stay in bf16"
_DEFAULT_WEIGHTS = {
    "auto": _DEFAULT,
    STORED: "the default: the checkpoint's own values, as narrow as it has them",
}
_STORED_GROWTH = 1.1  # since scales are held in 16 bits
_DENSE_STEP_TOKENS, _MOST_STEP_TOKENS = 192, 1024


class CpuBackend(PagedBackend):
    name = "cpu"
    weight_formats = tuple(WEIGHT_BITS)
    cache_formats = tuple(CACHE_FORMATS)
    unquantized = {"weights": "bf16", "kv_cache_dtype": "bf16"}

    def __init__(self, settings: Settings, model: Model, host: Host) -> None:
        if model.source.is_openvino_ir:
            raise UnsupportedModel("the model is OpenVINO IR")
        if not model.description.is_known_to_transformers:  # so its config has no defaults
            raise UnsupportedModel(f"transformers has no {model.description.config['model_type']}")
        self._spec = spec = read_spec(model.description.config, settings.max_model_len)
        check_readable(model.description.config)
        self._stored = stored = read_quantization(model.description.config)
        weights, cache = settings.weights, settings.kv_cache_dtype
        self._weights = STORED if weights == "auto" and stored.bits else weights
        self._reads = self._weight_reads(self._weights)
        # So that each expert gets a whole band of rows for the weights that it reads.
        rows = int(BAND_ROWS / self._reads.active_share)
        self.usual_step_tokens = min(max(_DENSE_STEP_TOKENS, rows), _MOST_STEP_TOKENS)
        super().__init__(settings, model, host)

        self.plan = plan = Plan(
            {"auto": "int8", STORED: str(stored.method)}.get(self._weights, weights),
            AUTO_CACHE if cache == "auto" else cache,
            {},
        )
        weights_reason = _DEFAULT_WEIGHTS.get(self._weights, "from --weights")
        cache_reason = _DEFAULT if cache == "auto" else "from --kv-cache-dtype"
        kernels = expected_instruction_set(settings.cache_dir, checks_with(spec, self._weights))
        plan.reasons = {
            "Back end": f"with {kernels.name} kernels",
            "Weights": f"{plan.weights} ({weights_reason})",
            "KV cache": f"{plan.kv_cache_dtype} ({cache_reason})",
            **self._plan_or_name_a_fit().reasons,
        }

    def load(self) -> Loaded:
        settings, spec = self.settings, self._spec
        interleave_memory(self.host.own_nodes)
        kernels = load_kernels(settings.cache_dir, checks_with(spec, self._weights))
        weights, measured = open_entry(settings, self.model, spec, self._weights, self.threads)
        bf16_cache = measured.bf16_cache if settings.kv_cache_dtype == "auto" else []
        self._log_cost(measured, bf16_cache)
        if self._weights == STORED:
            _log_widening(weights)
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

    def _plan_or_name_a_fit(self) -> Resources:
        layout = self._cache_layout([])
        try:
            return self._plan_resources(self._weight_bytes(self._weights), layout)
        except OctavoError as refusal:
            for name in WEIGHT_BITS:
                with contextlib.suppress(OctavoError):
                    self._plan_resources(size := self._weight_bytes(name), layout)
                    break
            else:
                raise
            raise OctavoError(
                f"{refusal} It would fit with --weights {name} ({size_text(size)}). "
                "`octavo quality` measures what a format costs."
            ) from None

    def _bits(self, weights: str) -> float:
        if weights == STORED and self._stored.bits:
            return self._stored.bits * _STORED_GROWTH
        return WEIGHT_BITS.get(weights, WEIGHT_BITS["int8"])

    def _weight_bytes(self, weights: str) -> int:
        table, bits = self._spec.embedding, 16.0
        if weights in CODE_BITS or (weights == STORED and self._stored.method == "gguf"):
            bits = 0 if self._spec.is_tied else self._bits(weights)
        return self._weight_reads(weights).total_bytes + int(
            table.outputs * table.inputs * bits / 8
        )

    def _weight_reads(self, weights: str) -> WeightReads:
        sizes = {False: 0, True: 0}  # of dense matrices, and of experts'
        for stage in self._spec.stages:
            for recipe in recipes(stage).values():
                bits = 16 if recipe.stays_exact else self._bits(weights)
                sizes[bool(recipe.experts)] += int(recipe.size * bits / 8)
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


def _log_widening(weights: Weights) -> None:
    formats = [matrix.format for stage in weights.stages for matrix in stage.values()]
    if widened := formats.count(INT8):
        log.info(
            "%d matrices keep the checkpoint's values. %d are converted to int8, since it has them "
            "as floats or in a type that the kernels do not read",
            formats.count(IMPORTED),
            widened,
        )
