"""The accuracy check: what number formats cost a model, and which layers cannot afford them.

It never holds more than one layer in bfloat16. Each variant of the model is a residual stream, and
all the variants of a pass go through a layer before the next is read.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.weights import Matrices
from octavo.models.formats.tensors import Array
from octavo.models.spec import ModelSpec
from octavo.quality.fidelity import Reference

Load = Callable[[int], tuple[Matrices, Matrices]]  # a stage's, exact and quantized


@dataclass(frozen=True)
class Variant:
    """The model with some stages quantized. The others have bf16 weights, or a bf16 cache."""

    weights: frozenset[int] = frozenset()
    cache: frozenset[int] = frozenset()
    cache_format: str = "bf16"

    def sparing(self, stages: Iterable[int]) -> "Variant":
        spared = set(stages)
        return Variant(self.weights - spared, self.cache - spared, self.cache_format)


_EXACT = Variant()


class AccuracyCheck:
    def __init__(self, spec: ModelSpec, runner: LayerRunner, embedded: Array) -> None:
        self._spec, self._runner, self._embedded = spec, runner, embedded
        self._head = len(spec.layers)
        self._reference: Reference | None = None

    def measure(
        self, variants: Iterable[Variant], load: Load, embedded: Array | None = None
    ) -> dict[Variant, float]:
        """Each one's KL divergence from the exact model, which the first pass runs too. Later
        passes may start from the text as a quantized table has `embedded` it."""
        first = [] if self._reference else [_EXACT]
        streams = dict.fromkeys(
            [*first, *variants], self._embedded if embedded is None else embedded
        )
        for stage in range(self._head):
            self._advance(streams, stage, load(stage))
        head, costs = load(self._head), {}
        for variant, residual in streams.items():
            logits = self._run(variant, self._head, head, residual)
            self._reference = self._reference or Reference(logits)
            costs[variant] = 0.0 if variant == _EXACT else self._reference.divergence(logits)
        return costs

    def stages_to_spare(self, limits: dict[Variant, float], load: Load) -> dict[Variant, list[int]]:
        """For each variant, enough of its most harmful stages to bring it within its KL limit."""
        choices = {
            variant: [suspects[:count] for count in _growing_counts(len(suspects))]
            for variant, suspects in self._rank_suspects(limits, load).items()
        }
        trials = [variant.sparing(x) for variant, own in choices.items() for x in own[:-1]]
        costs, spared = self.measure(trials, load), {}
        for variant, (*some, every) in choices.items():
            enough = (
                stages for stages in some if costs[variant.sparing(stages)] <= limits[variant]
            )
            spared[variant] = sorted(next(enough, every))
        return spared

    def _rank_suspects(self, limits: dict[Variant, float], load: Load) -> dict[Variant, list[int]]:
        """By how much a layer disturbs its own output, given the exact input."""
        harms: dict[Variant, dict[int, float]] = {variant: {} for variant in limits}
        exact = self._embedded
        for stage in range(self._head):
            streams = dict.fromkeys([_EXACT, *limits], exact)
            self._advance(streams, stage, load(stage))
            exact = streams[_EXACT]
            for variant, harm in harms.items():
                harm[stage] = np.nan_to_num(disturbance(streams[variant], exact), nan=np.inf)
        assert self._reference
        for variant, harm in harms.items():
            if self._head in variant.weights:  # first if it takes much of the limit, else last
                logits = self._run(variant, self._head, load(self._head), exact)
                harm[self._head] = (
                    np.inf if self._reference.divergence(logits) > limits[variant] / 2 else 0
                )
        return {v: sorted(harm, key=harm.__getitem__, reverse=True) for v, harm in harms.items()}

    def _advance(
        self, streams: dict[Variant, Array], stage: int, loaded: tuple[Matrices, Matrices]
    ) -> None:
        for variant, residual in streams.items():
            streams[variant] = self._run(variant, stage, loaded, residual)

    def _run(
        self, variant: Variant, stage: int, loaded: tuple[Matrices, Matrices], residual: Array
    ) -> Array:
        cache_format = variant.cache_format if stage in variant.cache else "bf16"
        matrices = loaded[stage in variant.weights]
        blocks = self._spec.stages[stage]
        outputs = self._runner.run(blocks, matrices, cache_format, residual, stream=variant)
        return outputs[:, : self._spec.vocab_size] if stage == self._head else outputs


def disturbance(residual: Array, expected: Array) -> float:
    """The mean over tokens of the squared relative error."""
    errors = np.square(residual - expected).reshape(len(expected), -1).sum(1)
    return float((errors / (np.square(expected).reshape(len(expected), -1).sum(1) + 1e-20)).mean())


def _growing_counts(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 9 and so on up to `most`, since a few layers are usually to blame."""
    counts = [1]
    while counts[-1] < most:
        counts.append(min(most, max(counts[-1] + 1, counts[-1] * 3 // 2)))
    return counts
