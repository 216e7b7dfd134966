"""Granite 3: Llama with four multipliers."""

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        attention = build.attention(
            config, f"{name}.self_attn", index, scale=config["attention_multiplier"]
        )
        mlp = build.mlp(config, f"{name}.mlp")
        scale = config["residual_multiplier"]
        return (
            Block(rms_norm(config, f"{name}.input_layernorm"), attention, scale),
            Block(rms_norm(config, f"{name}.post_attention_layernorm"), mlp, scale),
        )

    head = Block(
        rms_norm(config, "model.norm"), build.lm_head(config), 1 / config["logits_scaling"]
    )
    layers = build.layers(config, layer)
    return ModelSpec(build.embedding(config), layers, head, config["embedding_multiplier"])
