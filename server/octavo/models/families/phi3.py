"""Phi-3 and Phi-4: Mistral with fused matrices, and RoPE that may cover a part of each head."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        window = build.sliding_window(config, index)
        attention = build.attention(
            config, f"{name}.self_attn", index, partial_rope=True, window=window
        )
        attention = replace(attention, qkv=build.fused(attention.qkv, f"{name}.self_attn.qkv_proj"))
        mlp = build.mlp(config, f"{name}.mlp")
        mlp = replace(mlp, gate_up=build.fused(mlp.gate_up, f"{name}.mlp.gate_up_proj"))
        return build.llama_layer(config, name, attention, mlp)

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
