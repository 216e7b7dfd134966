"""Granite 4: Mamba-2 or attention, and then an MLP that may have experts beside it."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.families import granite, granitemoe
from octavo.models.rope import NO_ROPE
from octavo.models.spec import Convolution, Layer, ModelSpec, Module


def spec(config: Config) -> ModelSpec:
    def mixer(index: int, name: str) -> Module:
        if config["layer_types"][index] in ("linear_attention", "mamba"):
            build.expect(config, hidden_act="silu")
            return build.mamba2(
                config,
                name := f"{name}.mamba",
                Convolution(f"{name}.conv1d", config["mamba_d_conv"], config["mamba_conv_bias"]),
                rms_norm(config, f"{name}.norm"),
                heads=(config["mamba_n_heads"], config["mamba_d_head"]),
                keys=(config["mamba_n_groups"], config["mamba_d_state"]),
                norm_groups=1,
            )
        scale = config["attention_multiplier"]
        attention = build.attention(config, f"{name}.self_attn", index, scale=scale)
        has_rope = config["position_embedding_type"] == "rope"
        return attention if has_rope else replace(attention, rope=NO_ROPE)

    def layer(index: int, name: str) -> Layer:
        ffn: Module
        ffn = shared = granitemoe.mlp(config, f"{name}.shared_mlp", "shared_intermediate_size")
        if config["num_local_experts"]:
            ffn = replace(granitemoe.mixture(config, name), shared_expert=shared)
        return build.llama_layer(config, name, mixer(index, name), ffn)

    return granite.scaled(config, layer)
