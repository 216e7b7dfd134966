"""Builds a model's cache entry, a layer at a time: its weights, and what the formats cost it."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from octavo.backends.cpu.accuracy import AccuracyCheck, Load, Variant
from octavo.backends.cpu.convert import convert, embedding_rows
from octavo.backends.cpu.entry import AUTO_CACHE, MEASUREMENTS_FILE, Measurements
from octavo.backends.cpu.kernels.layout import Matrix
from octavo.backends.cpu.kernels.pages import CACHE_FORMATS
from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.orders import gather, padded
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.quantizer import Quantizer
from octavo.backends.cpu.recipes import Recipe, recipes
from octavo.backends.cpu.weight_formats import CODE_BITS, STORED, checks_with
from octavo.backends.cpu.weights import Matrices, WeightsWriter
from octavo.backends.cpu.widths import EMBEDDING, WIDEST, Part, Survey, share_bits
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.models.description import Model
from octavo.models.families import read_spec
from octavo.models.formats.quantized import decoded
from octavo.models.formats.reader import open_checkpoint
from octavo.models.formats.tensors import Array
from octavo.quality.texts import feedback_documents, passages
from octavo.simd.kernel_cache import load_kernels
from octavo.simd.vector import LANES

# Of KL divergence. The weights may take what the cache leaves of the total.
_CACHE_LIMIT, _TOTAL_LIMIT = 0.005, 0.01


def build(folder: Path, model: Model, weights: str, threads: int, cache_dir: Path) -> None:
    """`weights` is a format. With "auto" (int8) or STORED, layers that it would harm stay bf16."""
    # Slices are shared among our own threads, which BLAS's would only fight.
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        measured = _Preparation(folder, model, weights, pool, threads, cache_dir).run()
    (folder / MEASUREMENTS_FILE).write_bytes(msgspec.json.encode(measured))


class _Preparation:
    def __init__(
        self,
        folder: Path,
        model: Model,
        weights: str,
        pool: ThreadPoolExecutor,
        threads: int,
        cache_dir: Path,
    ) -> None:
        config, self._name, self._pool = model.description.config, model.source.name, pool
        self._spec = spec = read_spec(config)
        self._stages = frozenset(range(len(spec.stages)))
        self._checkpoint = open_checkpoint(model)
        self._weights, self._writer = weights, WeightsWriter(spec, folder)
        self._calibration = calibration = [x.tokens for x in passages(model, "calibration")]
        if weights in CODE_BITS:
            calibration = calibration + feedback_documents(model)
        evaluation, sampled = map(list, zip(*passages(model, "evaluation"), strict=True))
        rows = max(sum(map(len, sequences)) for sequences in (calibration, evaluation))
        kernels = load_kernels(cache_dir, checks_with(spec, weights))
        self._workspace = workspace = Workspace(kernels, threads, rows)
        self._evaluator = evaluator = LayerRunner(workspace, spec.hidden_size, evaluation, sampled)
        calibrator = LayerRunner(workspace, spec.hidden_size, calibration)
        residual, self._embedded = self._embed(calibrator, evaluator)
        self._quantizer = Quantizer(
            spec, self._checkpoint, calibrator, residual, kernels, pool, weights == STORED
        )
        self._check = AccuracyCheck(spec, evaluator, self._embedded)

    def run(self) -> Measurements:
        weights, quantizer = self._weights, self._quantizer
        if weights in CODE_BITS:
            quantizer.widths = self._choose_widths(CODE_BITS[weights])
        with progress("Converting weights", len(self._stages)) as advance:

            def write(stage: int) -> tuple[Matrices, Matrices]:
                exact = self._convert(stage)
                served = exact if weights == "bf16" else quantizer.quantize(stage, exact)
                self._writer.write(stage, served)
                advance()
                return exact, served

            self._check.measure([], write)
        table = quantizer.table or embedding_rows(self._spec, self._checkpoint)
        self._writer.write_embeddings(table, quantizer.is_tied)
        self._checkpoint.check_all_read(self._spec.unused)

        narrow_weights = Variant(weights=self._stages)
        narrow_cache = Variant(cache=self._stages, cache_format=AUTO_CACHE)
        kl = self._measure_as_stored(narrow_cache)
        cache_cost = self._cache_cost(narrow_cache, estimate=kl["auto"] - kl["bf16"])
        limits = {narrow_cache: _CACHE_LIMIT} if cache_cost > _CACHE_LIMIT else {}
        rest = _TOTAL_LIMIT - min(cache_cost, _CACHE_LIMIT)
        if weights in ("auto", STORED) and not kl["bf16"] <= rest:
            limits[narrow_weights] = rest
        if not limits:
            return Measurements([], [], kl)
        spared, written = self._spare(limits), self._writer.open().stages
        bf16_weights, bf16_cache = spared.get(narrow_weights, []), spared.get(narrow_cache, [])
        for stage in bf16_weights:
            self._writer.write(stage, self._convert(stage, written[stage]))
        kl = self._measure_as_stored(narrow_cache.sparing(bf16_cache))
        return Measurements(bf16_weights, bf16_cache, kl)

    def _measure_as_stored(self, auto_cache: Variant) -> dict[str, float]:
        """With each --kv-cache-dtype."""
        stages, stored = self._stages, self._writer.open()
        variants = {name: Variant(stages, stages, name) for name in CACHE_FORMATS}
        variants["auto"] = replace(auto_cache, weights=stages)
        with progress("Measuring the cache formats", len(stages)) as advance:

            def read(stage: int) -> tuple[Matrices, Matrices]:
                advance()
                return {}, stored.stages[stage]

            embedded = stored.embed(self._evaluator.batch.token_ids)
            costs = self._check.measure(variants.values(), read, embedded)
        return {name: costs[variant] for name, variant in variants.items()}

    def _cache_cost(self, cache: Variant, estimate: float) -> float:
        """With exact weights. Those are slow, so a small `estimate` is taken as it is."""
        if estimate < _CACHE_LIMIT / 2:
            return max(estimate, 0)
        with self._reloading("Measuring the cache alone", passes=1) as load:
            cost = self._check.measure([cache], load)[cache]
        if np.isnan(cost):
            raise OctavoError(f"{self._name} computes NaN on plain text: its weights are damaged.")
        return cost

    def _convert(self, stage: int, stored: Matrices | None = None) -> Matrices:
        """With the constants that were `stored`, since a table of them takes long to work out."""

        def one(role: str, recipe: Recipe) -> Matrix:
            if not stored:
                return convert(recipe, self._checkpoint)
            matrix = convert(replace(recipe, constants=None), self._checkpoint)
            return replace(matrix, constants=stored[role].constants)

        own = recipes(self._spec.stages[stage])
        return dict(zip(own, self._pool.map(one, own, own.values()), strict=True))

    def _embed(self, *runners: LayerRunner) -> Iterator[Array]:
        spec = self._spec
        (table,) = self._checkpoint.parts(spec.embedding)
        for runner in runners:
            rows = decoded(table[runner.batch.token_ids]) * np.float32(spec.embedding_scale)
            yield gather(rows, padded(spec.hidden_size), 1).reshape(len(rows), -1, LANES)

    def _choose_widths(self, mean_bits: float) -> dict[Part, int]:
        if mean_bits == WIDEST:
            return defaultdict(lambda: WIDEST)
        spec, head = self._spec, len(self._spec.layers)
        brief = LayerRunner(self._workspace, spec.hidden_size, self._calibration)
        (residual,) = self._embed(brief)
        quantizer = replace(self._quantizer, calibrator=brief, residual=residual)
        survey = Survey(spec, self._evaluator, self._embedded)
        with progress("Finding the most sensitive matrices", head + 1) as advance:
            for stage in range(head):
                exact = self._convert(stage)
                survey.add_layer(stage, exact, quantizer.narrowings(stage, exact))
                advance()
            exact = self._convert(head)
            harms = survey.finish(exact, quantizer.narrowings(head, exact))
        if quantizer.is_tied:
            both = harms[tied := Part(head, "lm_head")]
            harms[tied] = replace(both, kl=both.kl + harms.pop(EMBEDDING).kl)
        return share_bits(harms, mean_bits)

    def _spare(self, limits: dict[Variant, float]) -> dict[Variant, list[int]]:
        with self._reloading("Finding the layers to keep in bf16", passes=2) as load:
            return self._check.stages_to_spare(limits, load)

    @contextmanager
    def _reloading(self, purpose: str, passes: int) -> Iterator[Load]:
        stored = self._writer.open().stages
        with progress(purpose, passes * len(stored)) as advance:

            def load(stage: int) -> tuple[Matrices, Matrices]:
                advance()
                return self._convert(stage, stored[stage]), stored[stage]

            yield load
