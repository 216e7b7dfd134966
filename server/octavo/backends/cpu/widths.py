"""Shares out a model's bits: the matrices that rounding harms most get the widest codes.

Harm is measured by narrowing one part of a model that is otherwise at the widest. To follow each
part through the whole model would take time in the square of its depth. So that is done for a few
runs of layers, and a run's KL divergence is shared among its parts by how much each disturbs the
output of its own block.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from octavo.backends.cpu.accuracy import disturbance
from octavo.backends.cpu.kernels.layout import Matrix
from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.narrow import Narrowing
from octavo.backends.cpu.recipes import Recipe, recipes
from octavo.backends.cpu.weights import Matrices
from octavo.models.formats.tensors import Array
from octavo.models.spec import Layer, ModelSpec
from octavo.quality.fidelity import Reference
from octavo.simd.vector import LANES

_SQUARED_ERROR = {4: 0.0068, 5: 0.0021, 6: 0.00055}  # of a weight, as a share of its square
NARROWEST, WIDEST = min(_SQUARED_ERROR), max(_SQUARED_ERROR)
_RUNS = 6
_TINY = 1e-20


class Part(NamedTuple):
    """Of a matrix, as the checkpoint stores it: the keys, say."""

    stage: int
    role: str
    number: int = 0


EMBEDDING = Part(-1, "embedding")


@dataclass(frozen=True)
class Harm:
    kl: float  # at the narrowest
    weights: int


def parts_of_panels(recipe: Recipe) -> Array:
    """Which part each panel comes from."""
    ends = np.cumsum([outputs for source in recipe.sources for _, outputs in source.parts])
    parts = ends.searchsorted(recipe.outputs.reshape(-1, LANES).max(1), "right")
    return np.tile(parts, recipe.experts or 1)


def share_bits(harms: Mapping[Part, Harm], mean_bits: float) -> dict[Part, int]:
    """Each further bit goes where it saves the most KL for its size."""
    widths = dict.fromkeys(harms, NARROWEST)
    spare = (mean_bits - NARROWEST) * sum(harm.weights for harm in harms.values())
    offers = [
        ((_SQUARED_ERROR[bits] - _SQUARED_ERROR[bits + 1]) * harm.kl / harm.weights, part)
        for part, harm in harms.items()
        for bits in range(NARROWEST, WIDEST)
    ]
    for _, part in sorted(offers, reverse=True):
        if harms[part].weights <= spare:
            spare -= harms[part].weights
            widths[part] += 1
    return widths


class _Versions:
    """A matrix at both ends of the range."""

    def __init__(self, narrowing: Narrowing, recipe: Recipe) -> None:
        self._narrowing, self._parts = narrowing, parts_of_panels(recipe)
        narrowing = replace(narrowing, tried_scales=(1,))  # all parts lose alike by the haste
        self._narrow = narrowing.panels(np.full_like(self._parts, NARROWEST))
        self._wide = replace(narrowing, feedback=None).panels(np.full_like(self._parts, WIDEST))
        self.narrow, self.wide = map(narrowing.assemble, (self._narrow, self._wide))
        parts, panels = np.unique(self._parts, return_counts=True)
        sizes = panels * LANES * len(recipe.inputs)
        self.sizes: dict[int, int] = dict(zip(parts.tolist(), sizes.tolist(), strict=True))

    def narrow_in(self, part: int) -> Matrix:
        choices = zip(self._parts, self._narrow, self._wide, strict=True)
        return self._narrowing.assemble([x if own == part else y for own, x, y in choices])


class Survey:
    """Takes each stage in turn."""

    def __init__(self, spec: ModelSpec, runner: LayerRunner, embedded: Array) -> None:
        self._spec, self._runner, self._residual = spec, runner, embedded
        self._run_length = -(-len(spec.layers) // _RUNS)
        # The embedding table's rounding depends on the head's, which comes last. Noise stands in.
        noise = np.random.default_rng(0).standard_normal(embedded.shape, np.float32)
        noise *= np.sqrt(_SQUARED_ERROR[NARROWEST] * np.square(embedded).mean()) * (embedded != 0)
        # For the embedding and each run: the residual with only that narrowed, and its parts.
        self._streams = [embedded + noise]
        self._shares = [{EMBEDDING: Harm(1, spec.vocab_size * embedded[0].size)}]

    def add_layer(self, stage: int, exact: Matrices, narrowings: Mapping[str, Narrowing]) -> None:
        layer, streams = self._spec.layers[stage], self._streams
        versions, narrow, wide = self._versions(layer, exact, narrowings)
        if stage % self._run_length == 0:
            self._runner.fork(None, len(streams))
            streams.append(self._residual)
            self._shares.append({})
        for n, residual in enumerate(streams):
            streams[n] = self._run(layer, narrow if n == len(streams) - 1 else wide, residual, n)
        for block in layer:
            before, tried = self._residual, {}
            for role in (role for role in recipes((block,)) if role in versions):
                for part, size in versions[role].sizes.items():
                    matrices = {**wide, role: versions[role].narrow_in(part)}
                    tried[Part(stage, role, part)] = self._run((block,), matrices, before), size
            self._residual = self._run((block,), wide, before)  # last, to leave its keys and values
            for key, (residual, size) in tried.items():
                self._shares[-1][key] = Harm(disturbance(residual, self._residual) + _TINY, size)

    def finish(self, exact: Matrices, narrowings: Mapping[str, Narrowing]) -> dict[Part, Harm]:
        """With the head."""
        head = self._spec.stages[-1]
        versions, narrow, wide = self._versions(head, exact, narrowings)

        def logits(matrices: Matrices, residual: Array) -> Array:
            return self._run(head, matrices, residual)[:, : self._spec.vocab_size]

        reference = Reference(logits(wide, self._residual))
        harms: dict[Part, Harm] = {}
        for residual, share in zip(self._streams, self._shares, strict=True):
            kl = reference.divergence(logits(wide, residual)) / sum(x.kl for x in share.values())
            harms |= {part: replace(x, kl=kl * x.kl) for part, x in share.items()}
        kl = reference.divergence(logits(narrow, self._residual))
        ((role, own),) = versions.items()
        return harms | {Part(len(self._spec.layers), role): Harm(kl, own.sizes[0])}

    def _versions(
        self, layer: Layer, exact: Matrices, narrowings: Mapping[str, Narrowing]
    ) -> tuple[dict[str, _Versions], Matrices, Matrices]:
        """And the layer's matrices, all narrow and all wide."""
        versions = {role: _Versions(x, recipes(layer)[role]) for role, x in narrowings.items()}
        narrow = {**exact} | {role: x.narrow for role, x in versions.items()}
        return versions, narrow, {**exact} | {role: x.wide for role, x in versions.items()}

    def _run(
        self, layer: Layer, matrices: Matrices, residual: Array, stream: Hashable = None
    ) -> Array:
        return self._runner.run(layer, matrices, "int8", residual, stream)
