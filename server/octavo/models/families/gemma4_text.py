"""Gemma 4's text model. By size it has per-layer embeddings, shared keys and values, or experts."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import (
    Attention,
    Block,
    Layer,
    LayerInput,
    Linear,
    Mlp,
    ModelSpec,
    Module,
    Moe,
    MoeNorms,
    RmsNorm,
)

_ACTIVATION = "hidden_activation"


def spec(config: Config) -> ModelSpec:
    count = config["num_hidden_layers"]
    reusing = range(count - config["num_kv_shared_layers"], count)

    def layer(index: int, name: str) -> Layer:
        def block(module: Module, before: str | None, after: str) -> Block:
            norm = rms_norm(config, f"{name}.{before}_layernorm") if before else None
            return Block(norm, module, post_norm=rms_norm(config, f"{name}.{after}"))

        is_wide = config["use_double_wide_mlp"] and index in reusing
        sizes = {"intermediate_size": config["intermediate_size"] * (2 if is_wide else 1)}
        mlp = build.mlp(config | sizes, f"{name}.mlp", activation_key=_ACTIVATION)
        ffn = _beside_experts(config, name, mlp) if config.get("enable_moe_block") else mlp
        blocks = [
            block(_attention(config, name, index, reusing), "input", "post_attention_layernorm"),
            block(ffn, "pre_feedforward", "post_feedforward_layernorm"),
        ]
        if config.get("hidden_size_per_layer_input"):
            own_input = _layer_input(config, name, index)
            blocks.append(block(own_input, None, "post_per_layer_input_norm"))
        return *blocks[:-1], replace(blocks[-1], sum_scale=f"{name}.layer_scalar")

    head = Block(
        rms_norm(config, "model.norm"), build.lm_head(config, config["final_logit_softcapping"])
    )
    unused = [f"model.layers.{n}.self_attn.{side}_" for n in reusing for side in "kv"]
    layers, scale = build.layers(config, layer), config["hidden_size"] ** 0.5
    return ModelSpec(build.embedding(config), layers, head, scale, unused=tuple(unused))


def _attention(config: Config, layer_name: str, index: int, reusing: range) -> Attention:
    name, kinds = f"{layer_name}.self_attn", config["layer_types"]
    changes = {int(n): own for n, own in (config.get("per_layer_config") or {}).items()}
    # The last layer of each kind that has keys and values shares them with those that have none.
    shares = kinds[index] not in kinds[index + 1 : reusing.start]
    attention = build.attention(
        config | changes.get(index, {}),
        name,
        index,
        scale=1,
        window=build.sliding_window(config, index),
        qk_norms=build.qk_norms(config, name),
        value_norm=RmsNorm(None, config["rms_norm_eps"]),
        kv_name=kinds[index] if shares and reusing else None,
        reuses_kv=index in reusing,
    )
    queries, keys, values = attention.qkv.parts
    if config["attention_k_eq_v"] and not attention.window:
        values = keys
    parts = (queries,) if attention.reuses_kv else (queries, keys, values)
    return replace(attention, qkv=Linear(parts, attention.qkv.inputs))


def _beside_experts(config: Config, name: str, mlp: Mlp) -> Moe:
    hidden = config["hidden_size"]
    expert = build.mlp(config, f"{name}.experts.{{expert}}", "moe_intermediate_size", _ACTIVATION)
    return Moe(
        build.linear(f"{name}.router", hidden, proj=config["num_experts"]),
        config["top_k_experts"],
        renormalize=True,
        expert=build.or_stacked(expert, f"{name}.experts"),
        shared_expert=mlp,
        expert_scales=f"{name}.router.per_expert_scale",
        norms=MoeNorms(
            replace(rms_norm(config, f"{name}.router.scale"), scale=hidden**-0.5),
            rms_norm(config, f"{name}.pre_feedforward_layernorm_2"),
            rms_norm(config, f"{name}.post_feedforward_layernorm_1"),
            rms_norm(config, f"{name}.post_feedforward_layernorm_2"),
        ),
    )


def _layer_input(config: Config, name: str, index: int) -> LayerInput:
    """The embedding's scale and the projection's cancel, and the two terms are halved in energy."""
    hidden, size = config["hidden_size"], config["hidden_size_per_layer_input"]
    width = size * config["num_hidden_layers"]
    return LayerInput(
        Mlp(
            build.linear(name, hidden, per_layer_input_gate=size),
            build.linear(name, size, per_layer_projection=hidden),
            build.activation(config, _ACTIVATION),
            gated=False,
        ),
        build.embedding(config),
        build.linear("model", hidden, per_layer_model_projection=width),
        replace(rms_norm(config, "model.per_layer_projection_norm"), scale=0.5**0.5),
        build.linear("model", width, embed_tokens_per_layer=config["vocab_size"]),
        (size / 2) ** 0.5,
        index,
    )
