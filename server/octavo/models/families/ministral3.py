"""Ministral 3: Mistral whose queries grow with their position."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    growth = config["rope_parameters"]["llama_4_scaling_beta"]
    period = config["rope_parameters"]["original_max_position_embeddings"]

    def layer(index: int, name: str) -> Layer:
        window = build.sliding_window(config, index)
        attention = build.attention(config, f"{name}.self_attn", index, window=window)
        rope = replace(attention.rope, query_growth=growth, growth_period=period)
        mlp = build.mlp(config, f"{name}.mlp")
        return build.llama_layer(config, name, replace(attention, rope=rope), mlp)

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
