"""Qwen1.5 and Qwen2 with experts, beside a gated one that all tokens share."""

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        window = build.sliding_window(config, index)
        attention = build.attention(config, f"{name}.self_attn", index, window=window)
        ffn = build.qwen_ffn(config, f"{name}.mlp", index)
        return build.llama_layer(config, name, attention, ffn)

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
