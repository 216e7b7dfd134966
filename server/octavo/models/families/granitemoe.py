"""Granite 3 with experts, which are stacked in two tensors."""

from octavo.models import builders as build
from octavo.models.builders import Config
from octavo.models.families import granite
from octavo.models.spec import Layer, Mlp, ModelSpec, Moe


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        scale = config["attention_multiplier"]
        attention = build.attention(config, f"{name}.self_attn", index, scale=scale)
        return build.llama_layer(config, name, attention, mixture(config, name))

    return granite.scaled(config, layer)


def mlp(config: Config, name: str, size_key: str) -> Mlp:
    hidden, size = config["hidden_size"], config[size_key]
    return Mlp(
        build.linear(name, hidden, input_linear=2 * size),
        build.linear(name, size, output_linear=hidden),
        build.activation(config),
    )


def mixture(config: Config, layer_name: str) -> Moe:
    name = f"{layer_name}.block_sparse_moe"
    router = build.linear(
        f"{name}.router", config["hidden_size"], layer=config["num_local_experts"]
    )
    return Moe(
        router | build.fused(router, f"{name}.router"),
        config["num_experts_per_tok"],
        renormalize=True,
        expert=build.or_stacked(mlp(config, name, "intermediate_size"), f"{name}.experts"),
    )
