"""Granite 3: Llama with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        scale = config["attention_multiplier"]
        attention = build.attention(config, f"{name}.self_attn", index, scale=scale)
        return build.llama_layer(config, name, attention, build.mlp(config, f"{name}.mlp"))

    return scaled(config, layer)


def scaled(config: Config, layer: Callable[[int, str], Layer]) -> ModelSpec:
    """A model of such layers, with the multipliers that every Granite has around them."""
    layers = tuple(
        tuple(replace(block, scale=config["residual_multiplier"]) for block in blocks)
        for blocks in build.layers(config, layer)
    )
    head = Block(
        rms_norm(config, "model.norm"), build.lm_head(config), 1 / config["logits_scaling"]
    )
    return ModelSpec(build.embedding(config), layers, head, config["embedding_multiplier"])
