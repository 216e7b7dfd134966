"""The parts that families share, read from a config under transformers' usual keys and names."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.rope import read_rope
from octavo.models.spec import (
    Activation,
    Attention,
    Block,
    Convolution,
    Layer,
    Linear,
    LmHead,
    Mamba2,
    Mlp,
    Module,
    Moe,
    RmsNorm,
)

Config = dict[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}


def expect(config: Config, **values: object) -> None:
    for key, value in values.items():
        if config[key] != value:
            raise UnsupportedModel(
                f"the cpu back end cannot run this family with {key} {config[key]}"
            )


def linear(parent: str, inputs: int, **outputs: int) -> Linear:
    """The named children of module `parent`, concatenated."""
    return Linear(tuple((f"{parent}.{name}", size) for name, size in outputs.items()), inputs)


def fused(separate: Linear, name: str) -> Linear:
    """The same matrix, stored as one module."""
    return Linear(((name, separate.outputs),), separate.inputs)


def layers(config: Config, layer: Callable[[int, str], Layer]) -> tuple[Layer, ...]:
    """`layer` takes an index and a module's name."""
    return tuple(layer(n, f"model.layers.{n}") for n in range(config["num_hidden_layers"]))


def embedding(config: Config) -> Linear:
    table = linear("model", config["hidden_size"], embed_tokens=config["vocab_size"])
    return table | fused(table, "lm_head") if config["tie_word_embeddings"] else table


def lm_head(config: Config, soft_cap: float | None = None) -> LmHead:
    """A stored head wins over tying, as in transformers."""
    head = fused(table := embedding(config), "lm_head")
    return LmHead(head | table if config["tie_word_embeddings"] else head, soft_cap)


def rms_norm(config: Config, name: str, offset: float = 0) -> RmsNorm:
    return RmsNorm(name, config["rms_norm_eps"], offset)


def llama_layer(config: Config, name: str, mixer: Module, ffn: Module, offset: float = 0) -> Layer:
    return (
        Block(rms_norm(config, f"{name}.input_layernorm", offset), mixer),
        Block(rms_norm(config, f"{name}.post_attention_layernorm", offset), ffn),
    )


def qk_norms(config: Config, name: str, offset: float = 0) -> tuple[RmsNorm, RmsNorm]:
    return rms_norm(config, f"{name}.q_norm", offset), rms_norm(config, f"{name}.k_norm", offset)


def sliding_window(config: Config, layer: int) -> int | None:
    kind = config["layer_types"][layer] if config.get("layer_types") else "sliding_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise UnsupportedModel(f"the cpu back end has no {kind} layers")
    return (config.get("sliding_window") or None) if kind == "sliding_attention" else None


def attention(
    config: Config, name: str, layer: int, *, partial_rope: bool = False, **changes: Any
) -> Attention:
    """Llama's, with `changes` to its fields."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, size = config["num_key_value_heads"], config.get("head_dim") or hidden // heads
    if "rope" not in changes:
        rope = config["rope_parameters"]
        if config.get("layer_types"):  # each type may have its own
            rope = rope.get(config["layer_types"][layer], rope)
        changes["rope"] = read_rope(rope, size, partial_rope, config)
    usual = Attention(
        linear(name, hidden, q_proj=heads * size, k_proj=kv_heads * size, v_proj=kv_heads * size),
        linear(name, heads * size, o_proj=hidden),
        heads,
        kv_heads,
        size,
        changes["rope"],
        scale=size**-0.5,
    )
    return replace(usual, **changes)


def mamba2(
    config: Config,
    name: str,
    convolution: Convolution,
    norm: RmsNorm,
    heads: tuple[int, int],
    keys: tuple[int, int],
    norm_groups: int,
) -> Mamba2:
    """`heads` and `keys` are each a count and a size."""
    lowest, highest = config.get("time_step_limit") or (0, None)
    if lowest or (isinstance(highest, int | float) and highest < math.inf):
        raise UnsupportedModel("the cpu back end has no time_step_limit")
    hidden, inner = config["hidden_size"], math.prod(heads)
    first = linear(name, hidden, in_proj=2 * inner + 2 * math.prod(keys) + heads[0])
    last, sizes = linear(name, inner, out_proj=hidden), (heads[0], *keys, heads[1])
    return Mamba2(first, first, convolution, name, norm, last, *sizes, norm_groups)


def activation(config: Config, key: str = "hidden_act") -> Activation:
    if config[key] not in _ACTIVATIONS:
        raise UnsupportedModel(f"the cpu back end has no {config[key]} activation")
    return _ACTIVATIONS[config[key]]


def mlp(
    config: Config,
    name: str,
    size_key: str = "intermediate_size",
    activation_key: str = "hidden_act",
) -> Mlp:
    hidden, size = config["hidden_size"], config[size_key]
    return Mlp(
        linear(name, hidden, gate_proj=size, up_proj=size),
        linear(name, size, down_proj=hidden),
        activation(config, activation_key),
    )


def qwen_ffn(config: Config, name: str, layer: int) -> Mlp | Moe:
    """Qwen's experts, beside a gated one that all tokens share if the config gives its size."""
    experts = config.get("num_experts") or config.get("num_local_experts")
    is_sparse = (layer + 1) % config.get("decoder_sparse_step", 1) == 0
    if not (experts and is_sparse) or layer in (config.get("mlp_only_layers") or ()):
        return mlp(config, name)
    hidden, shared_key = config["hidden_size"], "shared_expert_intermediate_size"
    expert = mlp(config, f"{name}.experts.{{expert}}", "moe_intermediate_size")
    moe = Moe(
        linear(name, hidden, gate=experts),
        config["num_experts_per_tok"],
        renormalize=config.get("norm_topk_prob", True),
        expert=or_stacked(expert, f"{name}.experts"),
    )
    if not config.get(shared_key):
        return moe
    shared = mlp(config, f"{name}.shared_expert", shared_key)
    return replace(
        moe, shared_expert=shared, shared_gate=linear(name, hidden, shared_expert_gate=1)
    )


def or_stacked(expert: Mlp, name: str) -> Mlp:
    """Or as transformers 5 can save experts: all in two tensors of the module `name`."""
    first = "gate_up_proj" if expert.gated else "up_proj"
    return replace(
        expert,
        gate_up=expert.gate_up | fused(expert.gate_up, f"{name}.{first}"),
        down=expert.down | fused(expert.down, f"{name}.down_proj"),
    )
