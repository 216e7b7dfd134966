"""Measures what each number format costs this model, and finds the layers that cannot afford it."""

import bisect
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from octavo.backends.cpu.architecture import Architecture
from octavo.backends.cpu.forward import Forward, build_decoder
from octavo.backends.cpu.kernels.layout import (
    BLOCK_TOKENS,
    MATRICES_PER_LAYER,
    Floats,
    Records,
)
from octavo.backends.cpu.kernels.operands import NATIVE_BFLOAT16
from octavo.backends.cpu.weights import Array, Weights
from octavo.engine.interfaces import Batch, Chunk
from octavo.quality.fidelity import Fidelity
from octavo.simd.vector import LANES

KL_BAR = 0.005  # for the weights, and again for the cache


class Bench:
    """Runs variants of a model on one short text, against its bfloat16 form."""

    def __init__(self, arch: Architecture, exact: Weights, tokens: list[int], threads: int) -> None:
        self._arch, self._exact, self._matrices = arch, exact, exact.matrices()
        self._blocks = -(-len(tokens) // BLOCK_TOKENS)
        run = Chunk(tokens, 0, list(range(self._blocks)), range(len(tokens)))
        self._batch = Batch.of([run], BLOCK_TOKENS)
        self._forward = Forward(arch, threads, len(tokens), len(tokens))
        self._embedded = self._forward.embed(exact.embeddings(), self._batch.token_ids)
        self._reference = self._run(self._matrices, ["bf16"] * arch.layers, self._embedded).copy()

    def inputs(self) -> Iterator[Array]:
        """For each matrix in turn, its input [tokens, channels]."""
        for layer, _, _ in self._walk():
            yield from [self._input(role, layer) for role in range(MATRICES_PER_LAYER)]
        yield self._input(MATRICES_PER_LAYER, self._arch.layers - 1)

    def cache_cost(self, formats: list[str]) -> float:
        return self._cost(self._matrices, formats)

    def guard_cache(self, name: str, cost: float) -> tuple[set[int], float]:
        """The layers to keep in bf16, given the `cost` with none, and the cost that remains."""
        layers = range(self._arch.layers)
        return self._guard(
            lambda kept: (self._matrices, ["bf16" if n in kept else name for n in layers]), cost
        )

    def weights_cost(self, rounded: Weights) -> float:
        return self._cost(rounded.matrices(), ["bf16"] * self._arch.layers)

    def guard_weights(self, rounded: Weights, cost: float) -> tuple[set[int], float]:
        """As `guard_cache`. The LM head counts as one more layer."""
        layer_of = np.arange(len(self._matrices)) // MATRICES_PER_LAYER

        def variant(kept: set[int]) -> tuple[Records, list[str]]:
            matrices = np.where(np.isin(layer_of, list(kept)), self._matrices, rounded.matrices())
            return matrices, ["bf16"] * self._arch.layers

        return self._guard(variant, cost, has_head=True)

    def _guard(
        self,
        variant: Callable[[set[int]], tuple[Records, list[str]]],
        cost: float,
        has_head: bool = False,
    ) -> tuple[set[int], float]:
        if cost <= KL_BAR:
            return set(), cost
        # Suspects are ranked by how much they disturb their own output, which takes one pass.
        matrices, formats = variant(set())
        harm = {}
        for layer, before, after in self._walk():
            miss = self._run_layer(matrices, formats[layer], layer, before) - after
            relative = np.square(miss).sum((1, 2)) / (np.square(after).sum((1, 2)) + 1e-20)
            harm[layer] = np.nan_to_num(relative.mean(), nan=np.inf)
        suspects = sorted(harm, key=harm.__getitem__, reverse=True)
        if has_head:
            head_cost = self._cost(*variant(set(suspects)))
            suspects.insert(0 if head_cost > KL_BAR / 2 else len(suspects), len(suspects))
        costs = {0: cost, len(suspects): 0.0}

        def is_enough(count: int) -> bool:
            if count not in costs:
                costs[count] = self._cost(*variant(set(suspects[:count])))
            return costs[count] <= KL_BAR

        most = 1  # doubling first, since a few layers are usually to blame
        while not is_enough(most):
            most = min(2 * most, len(suspects))
        count = bisect.bisect_left(range(most), True, lo=most // 2, key=is_enough)
        return set(suspects[:count]), costs[count]

    def _cost(self, matrices: Records, formats: list[str]) -> float:
        fidelity = Fidelity()
        fidelity.add(self._reference, self._run(matrices, formats, self._embedded))
        return fidelity.kl

    def _run(
        self, matrices: Records, formats: list[str], residual: Floats, first: int = 0
    ) -> Floats:
        decoder = build_decoder(self._arch, matrices, formats, self._blocks, first)
        return self._forward.run(decoder, self._batch, residual)

    def _run_layer(
        self, matrices: Records, cache_format: str, layer: int, residual: Floats
    ) -> Floats:
        first = layer * MATRICES_PER_LAYER
        alone = matrices[[*range(first, first + MATRICES_PER_LAYER), -1]]
        alone["panels"][-1] = 0  # the head still completes the residual and norms it
        self._run(alone, [cache_format], residual, layer)
        return self._forward.residual.copy()

    def _walk(self) -> Iterator[tuple[int, Floats, Floats]]:
        """Each exact layer's input and output, just after it has run."""
        before = self._embedded
        for layer in range(self._arch.layers):
            after = self._run_layer(self._matrices, "bf16", layer, before)
            yield layer, before, after
            before = after

    def _input(self, role: int, layer: int) -> Array:
        groups = self._matrices[layer * MATRICES_PER_LAYER + role]["groups"]
        dtype = ml_dtypes.bfloat16 if NATIVE_BFLOAT16 else np.float32
        shape = groups, len(self._embedded), LANES
        inputs = np.ndarray(shape, dtype, self._forward.operands[role])
        return inputs.swapaxes(0, 1).astype(np.float32).reshape(len(self._embedded), -1)
