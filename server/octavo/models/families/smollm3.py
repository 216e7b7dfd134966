"""SmolLM3: Llama with some layers that have no RoPE."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.rope import NO_ROPE
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        window = build.sliding_window(config, index)
        attention = build.attention(config, f"{name}.self_attn", index, window=window)
        if not config["no_rope_layers"][index]:  # despite its name, this lists those with RoPE
            attention = replace(attention, rope=NO_ROPE)
        return build.llama_layer(config, name, attention, build.mlp(config, f"{name}.mlp"))

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
