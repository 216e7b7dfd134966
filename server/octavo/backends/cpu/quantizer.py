"""Gives a model's matrices their number format, a stage at a time."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from octavo.backends.cpu.coded_panels import Panel, assemble
from octavo.backends.cpu.convert import convert
from octavo.backends.cpu.imported import imported_panels
from octavo.backends.cpu.kernels.layout import IMPORTED, Matrix
from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.narrow import Narrowing
from octavo.backends.cpu.orders import padded
from octavo.backends.cpu.quantize import input_energy, quantize
from octavo.backends.cpu.recipes import Recipe, recipes
from octavo.backends.cpu.weights import Matrices
from octavo.backends.cpu.widths import EMBEDDING, Part, parts_of_panels
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.tensors import Array
from octavo.models.spec import LmHead, ModelSpec
from octavo.simd.linker import Kernels
from octavo.simd.vector import LANES

_Inputs = tuple[Array, Array | None]  # of a matrix: their `input_energy`, and samples of them


@dataclass
class Quantizer:
    """Stages must come in order: the calibration text goes through each in turn."""

    spec: ModelSpec
    checkpoint: Checkpoint
    calibrator: LayerRunner
    residual: Array  # of the calibration text
    kernels: Kernels
    pool: Executor
    keeps_codes: bool = False  # those of a quantized checkpoint
    widths: Mapping[Part, int] | None = None  # or else matrices become int8
    table: Matrix | None = None  # the embedding table as codes, once the head has been done

    @property
    def is_tied(self) -> bool:
        head = self.spec.head.module
        return isinstance(head, LmHead) and self.checkpoint.is_one(head.linear, self.spec.embedding)

    def quantize(self, stage: int, exact: Matrices) -> Matrices:
        own, served = recipes(self.spec.stages[stage]), dict(exact)
        wanted = [role for role, recipe in own.items() if not recipe.stays_exact]
        found = self.pool.map(self._stored_panels, (own[role] for role in wanted))
        stored = {role: panels for role, panels in zip(wanted, found, strict=True) if panels}
        is_head = stage == len(self.spec.layers)

        def store(role: str, quantized: Callable[[Matrix], Matrix]) -> None:
            if is_head and self.is_tied and (stored or self.widths is not None):
                self.table = quantized(_unscaled(exact[role], own[role]))
                served[role] = _scaled(self.table, exact[role])
            else:
                served[role] = quantized(exact[role])

        for role, panels in stored.items():
            store(role, partial(assemble, number_format=IMPORTED, panels=panels))
        if self.widths is None:
            for role, (energy, _) in self._calibrate(stage, served, wanted - stored.keys()).items():
                store(role, partial(quantize, energy=energy, threads=self.pool))
        else:
            for role, narrowing in self.narrowings(stage, exact).items():
                widths = [self.widths[Part(stage, role, n)] for n in parts_of_panels(own[role])]
                store(role, partial(_narrowed, narrowing=narrowing, widths=np.array(widths)))
        if is_head and not self.is_tied:
            self.table = self._own_table()
        return served

    def narrowings(self, stage: int, exact: Matrices) -> dict[str, Narrowing]:
        own = recipes(self.spec.stages[stage])
        found = self._calibrate(stage, exact, {role for role in own if not own[role].stays_exact})
        return {
            role: Narrowing.of(exact[role], *inputs, self.kernels, self.pool)
            for role, inputs in found.items()
        }

    def _calibrate(self, stage: int, matrices: Matrices, roles: set[str]) -> dict[str, _Inputs]:
        """Those roles' matrices must be bfloat16."""
        blocks, calibrator = self.spec.stages[stage], self.calibrator
        found: dict[str, _Inputs] = {}
        if head := matrices.get("lm_head"):  # only its input matters
            matrices = {"lm_head": replace(head, panels=1)}
        self.residual = calibrator.run(blocks, matrices, "bf16", self.residual)
        for role, recipe in recipes(blocks).items():
            if role not in roles:
                continue
            if recipe.experts and not recipe.input_norm:  # each expert has channels of its own
                found[role] = np.ones(len(recipe.inputs)), None
            else:
                samples = calibrator.last_input(role, matrices[role])
                found[role] = input_energy(samples, calibrator.batch.token_starts[:-1]), samples
        return found

    def _stored_panels(self, recipe: Recipe) -> list[Panel] | None:
        if not self.keeps_codes:
            return None
        panels = []
        for expert in recipe.each_expert:
            parts = [x for source in recipe.sources for x in self.checkpoint.parts(source, expert)]
            if not (own := imported_panels(recipe, parts)):
                return None
            panels += own
        return panels

    def _own_table(self) -> Matrix | None:
        spec = self.spec
        recipe = Recipe((spec.embedding,), padded(spec.vocab_size), padded(spec.hidden_size))
        if panels := self._stored_panels(recipe):
            return assemble(convert(recipe, self.checkpoint), IMPORTED, panels)
        if self.widths is None:
            return None
        widths = np.full(len(recipe.outputs) // LANES, self.widths[EMBEDDING])
        matrix, energy = convert(recipe, self.checkpoint), np.ones(len(recipe.inputs))
        return _narrowed(
            matrix, Narrowing.of(matrix, energy, None, self.kernels, self.pool), widths
        )


def _narrowed(matrix: Matrix, narrowing: Narrowing, widths: Array) -> Matrix:
    """`matrix` has the narrowing's weights, but may have other scales."""
    return replace(narrowing, matrix=matrix).assemble(narrowing.panels(widths))


def _unscaled(matrix: Matrix, recipe: Recipe) -> Matrix:
    inputs, outputs = (recipe.inputs >= 0).astype(np.float32), np.ones_like(matrix.output_scales)
    return replace(matrix, input_scales=inputs, output_scales=outputs)


def _scaled(matrix: Matrix, like: Matrix) -> Matrix:
    inputs, outputs = (
        matrix.input_scales * like.input_scales,
        matrix.output_scales * like.output_scales,
    )
    return replace(matrix, input_scales=inputs, output_scales=outputs)
