"""Which matrices each kind of module has, and how they are made of a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from octavo.backends.cpu import recurrent_weights
from octavo.backends.cpu.layer_inputs import layer_input_table
from octavo.backends.cpu.orders import alternating, gather, padded, runs, shifted
from octavo.models.formats.tensors import Array
from octavo.models.spec import (
    Attention,
    Block,
    Layer,
    LayerInput,
    Linear,
    LmHead,
    Mamba2,
    Mlp,
    Moe,
    Pool,
    Recurrence,
    RmsNorm,
    ShortConv,
)

if TYPE_CHECKING:  # serving does without ml_dtypes
    from octavo.models.formats.checkpoint import Checkpoint

Norms = tuple[tuple[RmsNorm, Array], ...]  # each with the order of its weights; concatenated
Constants = Callable[["Checkpoint"], Array]  # in whole cache lines


@dataclass(frozen=True)
class Recipe:
    sources: tuple[Linear, ...]  # their outputs are concatenated
    outputs: Array
    inputs: Array
    input_norm: RmsNorm | None = None
    output_norms: Norms = ()
    scale: float = 1
    experts: int = 0
    # These are never quantized: a near tie decides which experts run, and errors in a state's rate
    # of decay add up over a whole sequence.
    stays_exact: bool = False
    constants: Constants | None = None
    input_norm_order: Array | None = None  # of its weights, if that is not the inputs'

    @property
    def size(self) -> int:
        return len(self.outputs) * len(self.inputs) * max(1, self.experts)

    @property
    def each_expert(self) -> list[tuple[int, int] | None]:
        return [(n, self.experts) for n in range(self.experts)] or [None]


Recipes = dict[str, Recipe]  # by role


def recipes(layer: Layer) -> Recipes:
    """They need no checkpoint, so they also tell a model's size before its download."""
    return {role: recipe for block in layer for role, recipe in _block_recipes(block).items()}


def _block_recipes(block: Block) -> Recipes:
    match block.module:
        case Attention() as spec:
            return _attention(block, spec)
        case ShortConv() as spec:
            return _short_conv(block, spec)
        case Recurrence() as spec:
            return _recurrence(block, spec)
        case Mlp() as spec:
            return _mlp(block, spec)
        case LayerInput() as spec:
            first, last = _mlp(block, spec.mlp).values()
            first = replace(first, constants=partial(layer_input_table, spec))
            return {"layer_input.gate_up": first, "layer_input.down": last}
        case Moe() as spec:
            return _moe(block, spec)
        case LmHead() as spec:
            return {"lm_head": replace(_first(block, spec.linear), scale=block.scale)}
        case Pool():
            return {}


def _first(block: Block, source: Linear, outputs: Array | None = None) -> Recipe:
    """Of a matrix that reads the block's input."""
    order = padded(source.outputs) if outputs is None else outputs
    norm = block.norm if isinstance(block.norm, RmsNorm) else None
    return Recipe((source,), order, padded(source.inputs), norm)


def _last(block: Block, source: Linear, inputs: Array) -> Recipe:
    """Of one that makes its output. Its constant is the block's `sum_scale`."""
    order = padded(source.outputs)
    norms = ((block.post_norm, order),) if block.post_norm else ()
    constants = _vector(block.sum_scale, 1)
    return Recipe((source,), order, inputs, None, norms, block.scale, constants=constants)


def _vector(name: str | None, size: int) -> Constants | None:
    return (lambda stored: gather(stored.tensor(name, size), padded(size))) if name else None


def _attention(block: Block, spec: Attention) -> Recipes:
    """Heads come in the order queries, keys, values, gates. The constants are the sinks."""
    size, kv_heads = spec.head_size, 0 if spec.reuses_kv else spec.kv_heads
    plain, pairs = padded(size), len(spec.rope.frequencies)
    if size == 32 and spec.heads % 2 == 0 and not (spec.is_causal or pairs):
        plain = plain[:size]  # `whole_attention` takes two such heads in a group
    paired = plain.copy()  # with RoPE's pairs as neighbours
    paired[: 2 * pairs] = np.arange(2 * pairs).reshape(2, pairs).T.ravel()
    query_starts = np.arange(spec.heads) * size * (1 + spec.has_gate)
    queries, keys = runs(paired, query_starts), runs(paired, np.arange(kv_heads) * size)
    values = runs(plain, (kv_heads + np.arange(kv_heads)) * size)
    gates = runs(plain, query_starts + size if spec.has_gate else [])
    cached = shifted(np.concatenate([keys, values]), spec.heads * size * (1 + spec.has_gate))
    norms: Norms = ()
    if spec.qk_norms and spec.norms_span_heads:
        norms = tuple(zip(spec.qk_norms, (queries, keys), strict=True))
    elif spec.qk_norms:
        query, key = ((norm, paired) for norm in spec.qk_norms)
        norms = (query,) * spec.heads + (key,) * kv_heads
        norms += ((spec.value_norm, plain),) * kv_heads if spec.value_norm else ()
    qkv = _first(block, spec.qkv, np.concatenate([queries, cached, gates]))
    return {
        "qkv": replace(qkv, output_norms=norms, constants=_vector(spec.sinks, spec.heads)),
        "output": _last(block, spec.output, runs(plain, np.arange(spec.heads) * size)),
    }


def _short_conv(block: Block, spec: ShortConv) -> Recipes:
    channels = padded(size := spec.output.inputs)
    first = _first(block, spec.input, alternating(*(shifted(channels, n * size) for n in range(3))))
    filters = partial(recurrent_weights.filters, spec.convolution, channels)
    return {
        "mixer.input": replace(first, constants=filters),
        "mixer.output": _last(block, spec.output, channels),
    }


def _recurrence(block: Block, spec: Recurrence) -> Recipes:
    first = _first(block, spec.input, recurrent_weights.input_order(spec))
    rates = _first(block, spec.rates, recurrent_weights.rate_order(spec))
    head, starts = padded(spec.value_size), np.arange(spec.heads) * spec.value_size
    last = _last(block, spec.output, runs(head, starts))
    # A gated delta net's heads share their norm's weights.
    norm_order = last.inputs if isinstance(spec, Mamba2) else np.tile(head, spec.heads)
    filters = partial(recurrent_weights.recurrence_filters, spec)
    constants = partial(recurrent_weights.rate_constants, spec)
    return {
        "mixer.input": replace(first, constants=filters),
        "mixer.rates": replace(rates, constants=constants, stays_exact=True),
        "mixer.output": replace(last, input_norm=spec.norm, input_norm_order=norm_order),
    }


def _mlp(block: Block, spec: Mlp) -> Recipes:
    inner = order = padded(spec.down.inputs)
    if spec.is_interleaved:
        order = alternating(even := shifted(inner, inner), shifted(even, 1))
    elif spec.gated:
        order = alternating(inner, shifted(inner, spec.down.inputs))
    return {"gate_up": _first(block, spec.gate_up, order), "down": _last(block, spec.down, inner)}


def _moe(block: Block, spec: Moe) -> Recipes:
    """The router's constants are each expert's selection bias, and then each one's scale. With
    `spec.norms`, those of each `gate_up` are the weights of the norm on that MLP's output."""

    def router_constants(stored: "Checkpoint") -> Array:
        biases, scales = (
            stored.tensor(name, spec.experts) if name else np.full(spec.experts, usual, np.float32)
            for name, usual in ((spec.selection_bias, 0), (spec.expert_scales, 1))
        )
        return gather(np.stack([biases, scales * spec.scale]), padded(spec.experts), 1)

    def with_norm(recipe: Recipe, norm: RmsNorm) -> Recipe:
        def weights(stored: "Checkpoint") -> Array:
            return gather(stored.norm_weights(norm, spec.router.inputs), recipe.inputs)

        return replace(recipe, constants=weights)

    sources = (spec.router, spec.shared_gate) if spec.shared_gate else (spec.router,)
    router = _first(block, spec.router, padded(sum(source.outputs for source in sources)))
    found = {
        "router": replace(router, sources=sources, stays_exact=True, constants=router_constants)
    }
    found |= _mlp(block, spec.shared_expert) if spec.shared_expert else {}
    for role, recipe in _mlp(block, spec.expert).items():
        found[f"experts.{role}"] = replace(recipe, experts=spec.experts)
    if spec.latent:
        into, back = spec.latent
        found["experts.gate_up"] = replace(found["experts.gate_up"], input_norm=None)
        found["latent.into"] = _first(block, into)
        found["latent.back"] = _last(block, back, padded(back.inputs))
    if norms := spec.norms:
        experts = replace(found["experts.gate_up"], input_norm=norms.expert_input)
        found["router"] = replace(found["router"], input_norm=norms.router_input)
        found["gate_up"] = with_norm(found["gate_up"], norms.shared_output)
        found["experts.gate_up"] = with_norm(experts, norms.expert_output)
    return found
