"""LFM2: gated short convolutions with some attention, and perhaps experts."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config
from octavo.models.spec import (
    Attention,
    Block,
    Convolution,
    Layer,
    Mlp,
    ModelSpec,
    Moe,
    RmsNorm,
    ShortConv,
)


def spec(config: Config) -> ModelSpec:
    hidden = config["hidden_size"]

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, config["norm_eps"])

    def mlp(name: str, size: int) -> Mlp:
        gate_up = build.linear(name, hidden, w1=size, w3=size)
        return Mlp(gate_up, build.linear(name, size, w2=hidden), "silu")

    def mixture(name: str) -> Moe:
        expert = mlp(f"{name}.experts.{{expert}}", config["moe_intermediate_size"])
        return Moe(
            build.linear(name, hidden, gate=config["num_experts"]),
            config["num_experts_per_tok"],
            renormalize=config["norm_topk_prob"],
            expert=build.or_stacked(expert, f"{name}.experts"),
            scoring="sigmoid",
            selection_bias=f"{name}.expert_bias" if config["use_expert_bias"] else None,
            scale=config["routed_scaling_factor"],
        )

    def attention(name: str, index: int) -> Attention:
        norms = norm(f"{name}.q_layernorm"), norm(f"{name}.k_layernorm")
        usual = build.attention(config, name, index, qk_norms=norms)
        return replace(usual, output=build.fused(usual.output, f"{name}.out_proj"))

    def convolution(name: str) -> ShortConv:
        return ShortConv(
            build.linear(name, hidden, in_proj=3 * hidden),
            Convolution(f"{name}.conv", config["conv_L_cache"], config["conv_bias"]),
            build.linear(name, hidden, out_proj=hidden),
        )

    def layer(index: int, name: str) -> Layer:
        attends = config["layer_types"][index] == "full_attention"
        mixer = attention(f"{name}.self_attn", index) if attends else convolution(f"{name}.conv")
        is_sparse = config["model_type"] == "lfm2_moe" and index >= config["num_dense_layers"]
        ffn_name = f"{name}.feed_forward"
        ffn = mixture(ffn_name) if is_sparse else mlp(ffn_name, _inner_size(config))
        return Block(norm(f"{name}.operator_norm"), mixer), Block(norm(f"{name}.ffn_norm"), ffn)

    head = Block(norm("model.embedding_norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)


def _inner_size(config: Config) -> int:
    size: int = config["intermediate_size"]
    if config["model_type"] == "lfm2" and config["block_auto_adjust_ff_dim"]:
        size = int(config["block_ffn_dim_multiplier"] * (2 * size // 3))
        size += -size % config["block_multiple_of"]
    return size
