"""Builds a model's cache entry, a layer at a time: its weights, and what the formats cost it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from octavo.backends.cpu.accuracy import AccuracyCheck, Variant
from octavo.backends.cpu.convert import convert, embedding_rows
from octavo.backends.cpu.entry import AUTO_CACHES, MEASUREMENTS_FILE, Measurements
from octavo.backends.cpu.kernel_checks import checks_for
from octavo.backends.cpu.kernels.pages import CACHE_FORMATS
from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.quantize import input_energy, quantize
from octavo.backends.cpu.recipes import recipes
from octavo.backends.cpu.weights import Matrices, WeightsWriter
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.models.description import Model
from octavo.models.families import read_spec
from octavo.models.formats.reader import open_checkpoint
from octavo.quality.texts import passages
from octavo.simd.kernel_cache import load_kernels
from octavo.simd.vector import LANES

# Of KL divergence. The weights may take what the cache leaves of the total.
_CACHE_LIMIT, _TOTAL_LIMIT = 0.005, 0.01


def build(folder: Path, model: Model, weights: str, threads: int, cache_dir: Path) -> None:
    """`weights` is "bf16", "int8", or "auto" for int8 in all the layers that can afford it."""
    # Slices are shared among our own threads, which BLAS's would only fight.
    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        measured = _Preparation(folder, model, pool, threads, cache_dir).run(weights)
    (folder / MEASUREMENTS_FILE).write_bytes(msgspec.json.encode(measured))


class _Preparation:
    def __init__(
        self, folder: Path, model: Model, pool: ThreadPoolExecutor, threads: int, cache_dir: Path
    ) -> None:
        config, self._name, self._pool = model.description.config, model.source.name, pool
        self._spec = spec = read_spec(config)
        self._checkpoint = open_checkpoint(model)
        self._writer = WeightsWriter(spec, folder, embedding_rows(spec, self._checkpoint))
        embed = self._writer.open().embed
        calibration = [passage.tokens for passage in passages(model, "calibration")]
        evaluation, sampled = map(list, zip(*passages(model, "evaluation"), strict=True))
        rows = max(sum(map(len, sequences)) for sequences in (calibration, evaluation))
        workspace = Workspace(load_kernels(cache_dir, checks_for(spec)), threads, rows)
        self._calibrator = LayerRunner(workspace, spec.hidden_size, calibration)
        evaluator = LayerRunner(workspace, spec.hidden_size, evaluation, sampled)
        self._residual = embed(self._calibrator.batch.token_ids)
        self._check = AccuracyCheck(spec, evaluator, embed(evaluator.batch.token_ids))

    def run(self, weights: str) -> Measurements:
        stages = frozenset(range(len(self._spec.stages)))
        narrow_weights = Variant(weights=frozenset() if weights == "bf16" else stages)
        caches = [Variant(cache=stages, cache_format=name) for name in AUTO_CACHES]
        with progress("Converting weights", len(stages)) as advance:

            def write(stage: int) -> tuple[Matrices, Matrices]:
                exact = self._convert(stage)
                served = exact if weights == "bf16" else self._quantize(stage, exact)
                self._writer.write(stage, served)
                advance()
                return exact, served

            costs = self._check.measure([narrow_weights, *caches], write)
        self._checkpoint.check_all_read(self._spec.unused)
        narrow_cache = next((cache for cache in caches if costs[cache] <= _CACHE_LIMIT), caches[-1])
        if np.isnan(costs[narrow_cache]):
            raise OctavoError(f"{self._name} computes NaN on plain text: its weights are damaged.")

        limits = {narrow_cache: _CACHE_LIMIT}
        if weights == "auto":
            limits[narrow_weights] = _TOTAL_LIMIT - min(costs[narrow_cache], _CACHE_LIMIT)
        spared = self._spare({v: limit for v, limit in limits.items() if not costs[v] <= limit})
        bf16_weights, bf16_cache = spared.get(narrow_weights, []), spared.get(narrow_cache, [])
        for stage in bf16_weights:
            self._writer.write(stage, self._convert(stage))

        as_served = {name: Variant(stages, stages, name) for name in CACHE_FORMATS}
        as_served["auto"] = replace(narrow_cache.sparing(bf16_cache), weights=stages)
        with progress("Measuring the cache formats", len(stages)) as advance:
            stored = self._writer.open().stages

            def read(stage: int) -> tuple[Matrices, Matrices]:
                advance()
                return {}, stored[stage]

            costs = self._check.measure(as_served.values(), read)
        kl = {name: costs[variant] for name, variant in as_served.items()}
        return Measurements(bf16_weights, narrow_cache.cache_format, bf16_cache, kl)

    def _convert(self, stage: int) -> Matrices:
        own = recipes(self._spec.stages[stage])
        matrices = self._pool.map(lambda recipe: convert(recipe, self._checkpoint), own.values())
        return dict(zip(own, matrices, strict=True))

    def _quantize(self, stage: int, exact: Matrices) -> Matrices:
        """Stages must come in order: the calibration text goes through each in turn."""
        blocks, calibrator, quantized = self._spec.stages[stage], self._calibrator, dict(exact)
        self._residual = calibrator.run(blocks, exact, "bf16", self._residual)
        for role, recipe in recipes(blocks).items():
            if recipe.is_router:
                continue
            if recipe.experts and not recipe.input_norm:  # each expert has channels of its own
                energy = np.ones(exact[role].groups * LANES)
            else:
                inputs = calibrator.last_input(role, exact[role])
                energy = input_energy(inputs, calibrator.batch.token_starts[:-1])
            quantized[role] = quantize(exact[role], energy, self._pool)
        return quantized

    def _spare(self, limits: dict[Variant, float]) -> dict[Variant, list[int]]:
        if not limits:
            return {}
        stored = self._writer.open().stages
        with progress("Finding the layers to keep in bf16", 2 * len(stored)) as advance:

            def load(stage: int) -> tuple[Matrices, Matrices]:
                advance()
                return self._convert(stage), stored[stage]

            return self._check.stages_to_spare(limits, load)
