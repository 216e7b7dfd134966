"""From a checkpoint's tensors to the matrices that ops multiply by, in bfloat16."""

from collections.abc import Iterator

import numpy as np

from octavo.backends.cpu.kernels.layout import BFLOAT16, Matrix
from octavo.backends.cpu.orders import gather, padded
from octavo.backends.cpu.panels import SLICE_OUTPUTS, allocate_panels, fill_panels
from octavo.backends.cpu.recipes import Recipe
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.tensors import Array
from octavo.models.spec import ModelSpec, RmsNorm
from octavo.simd.vector import LANES


def convert(recipe: Recipe, checkpoint: Checkpoint) -> Matrix:
    outputs, inputs = recipe.outputs, recipe.inputs
    experts = recipe.each_expert
    weights = allocate_panels(len(outputs) * len(experts), len(inputs), np.uint16)
    biases = []
    for expert, own in zip(experts, np.split(weights, len(experts)), strict=True):
        parts = [checkpoint.matrix(source, expert) for source in recipe.sources]
        values = np.concatenate(parts) if len(parts) > 1 else parts.pop()
        for first, piece in _slices(values, outputs, inputs):
            fill_panels(own, first, piece)
        found = [(checkpoint.bias(source, expert), source.outputs) for source in recipe.sources]
        if any(bias is not None for bias, _ in found):
            whole = [np.zeros(size, np.float32) if bias is None else bias for bias, size in found]
            biases.append(gather(np.concatenate(whole), outputs) * recipe.scale)

    def norm_weights(norm: RmsNorm, order: Array) -> Array:
        return gather(checkpoint.norm_weights(norm, order.max() + 1), order)

    norm_order = inputs if recipe.input_norm_order is None else recipe.input_norm_order
    norms = [norm_weights(*pair) for pair in recipe.output_norms]
    return Matrix(
        BFLOAT16,
        groups=len(inputs) // LANES,
        panels=len(weights),
        weights=weights,
        input_scales=norm_weights(recipe.input_norm, norm_order)
        if recipe.input_norm
        else (inputs >= 0).astype(np.float32),
        output_scales=np.full(len(weights) * LANES, recipe.scale, np.float32),
        biases=np.concatenate(biases) if biases else None,
        norm_weights=np.concatenate(norms) if norms else None,
        constants=recipe.constants(checkpoint) if recipe.constants else None,
    )


def embedding_rows(spec: ModelSpec, checkpoint: Checkpoint) -> Iterator[Array]:
    """bfloat16 bits [tokens, padded hidden size], some tokens at a time."""
    values, tokens = checkpoint.matrix(spec.embedding), np.arange(spec.vocab_size)
    return (piece for _, piece in _slices(values, tokens, padded(spec.hidden_size)))


def _slices(values: Array, outputs: Array, inputs: Array) -> Iterator[tuple[int, Array]]:
    values = values.view(np.uint16)  # NumPy moves its own types much faster
    for first in range(0, len(outputs), SLICE_OUTPUTS):
        yield first, gather(gather(values, outputs[first : first + SLICE_OUTPUTS]), inputs, 1)
