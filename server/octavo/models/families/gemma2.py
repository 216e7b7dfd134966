"""Gemma 2: norms on both sides of each module, alternating windows, and soft caps."""

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec, Module, RmsNorm


def spec(config: Config) -> ModelSpec:
    def norm(name: str) -> RmsNorm:
        return rms_norm(config, name, offset=1)

    def block(module: Module, before: str, after: str) -> Block:
        return Block(norm(f"{before}_layernorm"), module, post_norm=norm(f"{after}_layernorm"))

    def layer(index: int, name: str) -> Layer:
        attention = build.attention(
            config,
            f"{name}.self_attn",
            index,
            scale=config["query_pre_attn_scalar"] ** -0.5,
            window=build.sliding_window(config, index),
            soft_cap=config.get("attn_logit_softcapping"),
        )
        mlp = build.mlp(config, f"{name}.mlp", activation_key="hidden_activation")
        return (
            block(attention, f"{name}.input", f"{name}.post_attention"),
            block(mlp, f"{name}.pre_feedforward", f"{name}.post_feedforward"),
        )

    head = Block(norm("model.norm"), build.lm_head(config, config.get("final_logit_softcapping")))
    layers = build.layers(config, layer)
    return ModelSpec(build.embedding(config), layers, head, config["hidden_size"] ** 0.5)
