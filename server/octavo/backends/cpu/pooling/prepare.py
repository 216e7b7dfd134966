"""Builds an embedding or rerank model's cache entry a layer at a time, and measures its error."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from octavo.backends.cpu.convert import convert, embedding_rows
from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.orders import gather, padded
from octavo.backends.cpu.pooling.backend import PREPARED_FILE, Prepared
from octavo.backends.cpu.pooling.checks import check_encoder
from octavo.backends.cpu.pooling.encoder import CpuEncoder, Unquantized, embed, pool
from octavo.backends.cpu.pooling.feedback import quantize_with_feedback
from octavo.backends.cpu.pooling.lower import LoweredEncoder, is_in_place
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.quantize import input_energy
from octavo.backends.cpu.recipes import recipes
from octavo.backends.cpu.weights import Matrices, WeightsWriter
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.engine.pooling import Vectors
from octavo.models.description import Model
from octavo.models.encoders import read_encoder_spec
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.reader import open_checkpoint
from octavo.models.formats.tensors import Array
from octavo.models.pooler_weights import read_classifier, read_floats, read_pooler
from octavo.models.spec import Layer, LayerNorm, ModelSpec, Pool
from octavo.protocol.messages import Text
from octavo.quality.texts import pooling_samples
from octavo.simd.kernel_cache import load_kernels
from octavo.simd.vector import LANES

# On the mean of 1 - cosine, and of a logit's error.
_LIMITS = {"embed": 0.0005, "rerank": 0.05}


def build(folder: Path, model: Model, weights: str, threads: int, cache_dir: Path) -> None:
    """`weights` is "bf16", "int8", or "auto" for int8 in all the layers that can afford it."""
    with threadpool_limits(1), ThreadPoolExecutor(threads) as workers:
        prepared = _Preparation(folder, model, workers, threads, cache_dir).run(weights)
    (folder / PREPARED_FILE).write_bytes(pickle.dumps(prepared))


class _Preparation:
    def __init__(
        self, folder: Path, model: Model, workers: ThreadPoolExecutor, threads: int, cache_dir: Path
    ) -> None:
        pooling = model.description.pooling
        assert pooling
        self._name, self._task, self._workers = model.source.name, pooling.task, workers
        self._spec = spec = read_encoder_spec(model.description.config)
        self._checkpoint = checkpoint = open_checkpoint(model)
        head = spec.head.module
        assert isinstance(head, Pool)
        self._small = Unquantized(
            _read_norms(spec, checkpoint),
            read_pooler(model, pooling) if pooling.modes else read_classifier(head, checkpoint),
            _read_positions(spec, checkpoint),
        )
        self._writer = WeightsWriter(spec, folder, embedding_rows(spec, checkpoint))
        samples = [pooling_samples(model, purpose) for purpose in ("calibration", "evaluation")]
        self._calibration, self._evaluation = samples
        rows = max(sum(len(text.token_ids) for text in texts) for texts in samples)
        self._workspace = Workspace(load_kernels(cache_dir, [check_encoder]), threads, rows)

    def run(self, weights: str) -> Prepared:
        spec = self._spec
        calibrator, calibration = self._begin(self._calibration)
        evaluator, exact = self._begin(self._evaluation)
        harms: dict[int, float] = {}  # how much each layer disturbs its own output
        with progress("Converting weights", len(spec.stages)) as advance:
            for index, blocks in enumerate(spec.stages):
                served = matrices = self._convert(index)
                before, exact = exact, self._run(evaluator, blocks, matrices, exact)
                if matrices and weights != "bf16":
                    calibration = self._run(calibrator, blocks, matrices, calibration)
                    served = self._quantize(matrices, calibrator)
                    miss = np.square(self._run(evaluator, blocks, served, before) - exact).sum(1)
                    harms[index] = np.mean(miss / (np.square(exact).sum(1) + 1e-20))
                self._writer.write(index, served)
                advance()
        self._checkpoint.check_all_read(spec.unused)
        expected = pool(spec, self._small.pooler, self._evaluation, exact)
        if not np.isfinite(expected).all():
            raise OctavoError(f"{self._name} computes NaN on plain text: its weights are damaged.")

        suspects, spared = sorted(harms, key=harms.__getitem__, reverse=True), 0
        error = self._error(expected)
        while weights == "auto" and not error <= _LIMITS[self._task] and spared < len(suspects):
            for index in (more := suspects[spared : spared + max(1, spared // 2)]):
                self._writer.write(index, self._convert(index))
            spared, error = spared + len(more), self._error(expected)
        return Prepared(self._small, sorted(suspects[:spared]), error)

    def _begin(self, texts: list[Text]) -> tuple[LayerRunner, Array]:
        spec, table = self._spec, self._small.positions
        runner = LayerRunner(self._workspace, spec.hidden_size, [x.token_ids for x in texts])
        return runner, embed(spec, self._writer.open(), table, texts, runner.batch)

    def _run(self, runner: LayerRunner, layer: Layer, matrices: Matrices, residual: Array) -> Array:
        """The residual after it."""
        size, rows = self._spec.hidden_size, len(residual)
        lowered = LoweredEncoder(self._workspace, size, [(layer, matrices)], self._small.norms)
        lowered.residual[:rows] = residual.reshape(rows, -1, LANES)
        return lowered.run(runner.batch).copy()

    def _convert(self, stage: int) -> Matrices:
        own = recipes(self._spec.stages[stage])
        matrices = self._workers.map(lambda x: convert(x, self._checkpoint), own.values())
        return dict(zip(own, matrices, strict=True))

    def _quantize(self, exact: Matrices, calibrator: LayerRunner) -> Matrices:
        starts, quantized = calibrator.batch.token_starts[:-1], {}
        for role, matrix in exact.items():
            samples = calibrator.last_input(role, matrix)
            energy = input_energy(samples, starts)
            quantized[role] = quantize_with_feedback(matrix, energy, samples, self._workers)
        return quantized

    def _error(self, expected: list[Vectors]) -> float:
        """Of the model as it is stored now."""
        encoder = CpuEncoder(self._spec, self._writer.open(), self._small, self._workspace)
        got, exact = np.array(encoder.forward(self._evaluation), float), np.array(expected, float)
        if self._task == "rerank":
            return float(np.abs(got - exact).mean())
        sizes = np.linalg.norm(got, axis=1) * np.linalg.norm(exact, axis=1)
        return float(1 - np.mean(np.vecdot(got, exact) / sizes))


def _read_norms(spec: ModelSpec, checkpoint: Checkpoint) -> dict[str | None, Array]:
    size, norms = spec.hidden_size, {}
    for norm in (block.norm for stage in spec.stages for block in stage if is_in_place(block)):
        assert norm
        if isinstance(norm, LayerNorm):
            pair = [checkpoint.tensor(f"{norm.name}.{kind}", size) for kind in ("weight", "bias")]
        else:
            pair = [checkpoint.norm_weights(norm, size), np.zeros(size, np.float32)]
        norms[norm.name] = gather(np.stack(pair), padded(size), 1)
    return norms


def _read_positions(spec: ModelSpec, checkpoint: Checkpoint) -> Array | None:
    if not spec.positions:
        return None
    types = read_floats(checkpoint, spec.positions.token_types)[:2, None]
    table = types + read_floats(checkpoint, spec.positions.table)
    return gather(table, padded(spec.hidden_size), 2).reshape(*table.shape[:2], -1, LANES)
