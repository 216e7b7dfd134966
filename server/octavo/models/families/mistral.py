"""Mistral: Llama with a sliding window."""

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        window = build.sliding_window(config, index)
        attention = build.attention(config, f"{name}.self_attn", index, window=window)
        mlp = build.mlp(config, f"{name}.mlp")
        return build.llama_layer(config, name, attention, mlp)

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
