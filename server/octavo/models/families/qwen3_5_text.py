"""Qwen3.5 and Qwen3-Next: gated delta nets with some gated attention, and perhaps experts."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Attention, Block, Convolution, GatedDelta, Layer, Linear, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        mixer = (
            _gated_delta(config, f"{name}.linear_attn")
            if config["layer_types"][index] == "linear_attention"
            else _attention(config, f"{name}.self_attn", index)
        )
        ffn = build.qwen_ffn(config, f"{name}.mlp", index)
        return build.llama_layer(config, name, mixer, ffn, offset=1)

    head = Block(rms_norm(config, "model.norm", offset=1), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)


def _attention(config: Config, name: str, index: int) -> Attention:
    norms = build.qk_norms(config, name, offset=1)
    usual = build.attention(config, name, index, partial_rope=True, qk_norms=norms, has_gate=True)
    (queries, size), *others = usual.qkv.parts
    return replace(usual, qkv=Linear(((queries, 2 * size), *others), usual.qkv.inputs))


def _gated_delta(config: Config, name: str) -> GatedDelta:
    build.expect(config, hidden_act="silu")
    hidden, is_next = config["hidden_size"], config["model_type"] == "qwen3_next"
    heads, key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    keys, values = key_heads * key_size, heads * value_size
    first = build.linear(name, hidden, in_proj_qkv=2 * keys + values, in_proj_z=values)
    rates = build.linear(name, hidden, in_proj_b=heads, in_proj_a=heads)
    return GatedDelta(
        build.fused(first, f"{name}.in_proj_qkvz") if is_next else first,
        build.fused(rates, f"{name}.in_proj_ba") if is_next else rates,
        Convolution(f"{name}.conv1d", config["linear_conv_kernel_dim"], has_bias=False),
        name,
        rms_norm(config, f"{name}.norm"),
        build.linear(name, values, out_proj=hidden),
        heads,
        key_heads,
        key_size,
        value_size,
        is_grouped=is_next,
    )
