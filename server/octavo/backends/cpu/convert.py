"""From a checkpoint's tensors to the matrices that ops multiply by, in bfloat16.

Matrices are reordered and padded with zeros, by lists of source indices in which -1 is padding.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from octavo.backends.cpu.kernels.layout import BFLOAT16, Matrix
from octavo.backends.cpu.panels import SLICE_OUTPUTS, allocate_panels, fill_panels
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.tensors import Array
from octavo.models.spec import Attention, Block, Layer, Linear, LmHead, Mlp, ModelSpec, Moe, RmsNorm
from octavo.simd.vector import LANES

Norms = tuple[tuple[RmsNorm, Array], ...]  # each with the order of its weights; concatenated


@dataclass(frozen=True)
class Recipe:
    sources: tuple[Linear, ...]  # their outputs are concatenated
    outputs: Array
    inputs: Array
    input_norm: RmsNorm | None = None
    output_norms: Norms = ()
    scale: float = 1
    experts: int = 0
    is_router: bool = False  # which is never quantized: a near tie decides which experts run

    @property
    def size(self) -> int:
        return len(self.outputs) * len(self.inputs) * max(1, self.experts)


def recipes(layer: Layer) -> dict[str, Recipe]:
    """By role. They need no checkpoint, so they also tell a model's size before its download."""
    return {role: recipe for block in layer for role, recipe in _block_recipes(block).items()}


def _block_recipes(block: Block) -> dict[str, Recipe]:
    def first(source: Linear, outputs: Array | None = None) -> Recipe:
        """Of a matrix that reads the block's input."""
        order = _padded(source.outputs) if outputs is None else outputs
        return Recipe((source,), order, _padded(source.inputs), block.norm)

    def last(source: Linear, inputs: Array, experts: int = 0) -> Recipe:
        """Of one that makes its output."""
        order = _padded(source.outputs)
        norms = ((block.post_norm, order),) if block.post_norm else ()
        return Recipe((source,), order, inputs, None, norms, block.scale, experts)

    def mlp(spec: Mlp, experts: int = 0) -> dict[str, Recipe]:
        inner, prefix = _padded(spec.down.inputs), "experts." if experts else ""
        halves = np.stack([inner, _shifted(inner, spec.down.inputs)])
        alternating = halves.reshape(2, -1, LANES).swapaxes(0, 1).ravel()
        return {
            f"{prefix}gate_up": replace(first(spec.gate_up, alternating), experts=experts),
            f"{prefix}down": last(spec.down, inner, experts),
        }

    match block.module:
        case Attention() as spec:
            plain, paired = _head_orders(spec)
            norms: Norms = ()
            if spec.qk_norms:  # values are not normed, but it is simplest to give them weights too
                query, key = ((norm, paired) for norm in spec.qk_norms)
                norms = (query,) * spec.heads + (key,) * (2 * spec.kv_heads)
            orders = [paired] * (spec.heads + spec.kv_heads) + [plain] * spec.kv_heads
            return {
                "qkv": replace(first(spec.qkv, _heads(spec, orders)), output_norms=norms),
                "output": last(spec.output, _heads(spec, [plain] * spec.heads)),
            }
        case Mlp() as spec:
            return mlp(spec)
        case Moe() as spec:
            sources = (spec.router, spec.shared_gate) if spec.shared_gate else (spec.router,)
            router = first(spec.router, _padded(sum(source.outputs for source in sources)))
            router = replace(router, sources=sources, is_router=True)
            shared = mlp(spec.shared_expert) if spec.shared_expert else {}
            return {"router": router} | shared | mlp(spec.expert, spec.experts)
        case LmHead() as spec:
            return {"lm_head": replace(first(spec.linear), scale=block.scale)}


def convert(recipe: Recipe, checkpoint: Checkpoint) -> Matrix:
    outputs, inputs = recipe.outputs, recipe.inputs
    experts = [(n, recipe.experts) if recipe.experts else None for n in range(recipe.experts or 1)]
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
            biases.append(_gather(np.concatenate(whole), outputs) * recipe.scale)

    def norm_weights(norm: RmsNorm, order: Array) -> Array:
        return _gather(checkpoint.norm_weights(norm, order.max() + 1), order)

    norms = [norm_weights(*pair) for pair in recipe.output_norms] * len(experts)
    return Matrix(
        BFLOAT16,
        groups=len(inputs) // LANES,
        panels=len(weights),
        weights=weights,
        input_scales=norm_weights(recipe.input_norm, inputs)
        if recipe.input_norm
        else np.ones(len(inputs), np.float32),
        output_scales=np.full(len(weights) * LANES, recipe.scale, np.float32),
        biases=np.concatenate(biases) if biases else None,
        norm_weights=np.concatenate(norms) if norms else None,
    )


def embedding_rows(spec: ModelSpec, checkpoint: Checkpoint) -> Iterator[Array]:
    """bfloat16 bits [tokens, padded hidden size], some tokens at a time."""
    values, tokens = checkpoint.matrix(spec.embedding), np.arange(spec.vocab_size)
    return (piece for _, piece in _slices(values, tokens, _padded(spec.hidden_size)))


def _padded(size: int) -> Array:
    return np.pad(np.arange(size), (0, -size % LANES), constant_values=-1)


def _shifted(order: Array, by: Array | int) -> Array:
    return np.where(order < 0, -1, order + by)


def _head_orders(spec: Attention) -> tuple[Array, Array]:
    """Of a head's channels: as they are, and with RoPE's pairs as neighbours."""
    plain, pairs = _padded(spec.head_size), len(spec.rope.frequencies)
    paired = plain.copy()
    paired[: 2 * pairs] = np.arange(2 * pairs).reshape(2, pairs).T.ravel()
    return plain, paired


def _heads(spec: Attention, orders: list[Array]) -> Array:
    return _shifted(np.stack(orders), spec.head_size * np.arange(len(orders))[:, None]).ravel()


def _gather(values: Array, order: Array, axis: int = 0) -> Array:
    if np.array_equal(order, np.arange(values.shape[axis])):
        return values
    picked = values.take(order, axis)
    picked.swapaxes(0, axis)[order < 0] = 0
    return picked


def _slices(values: Array, outputs: Array, inputs: Array) -> Iterator[tuple[int, Array]]:
    values = values.view(np.uint16)  # NumPy moves its own types much faster
    for first in range(0, len(outputs), SLICE_OUTPUTS):
        yield first, _gather(_gather(values, outputs[first : first + SLICE_OUTPUTS]), inputs, 1)
