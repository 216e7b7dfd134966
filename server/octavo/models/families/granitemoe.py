"""Granite 3 with experts, which are stacked in two tensors."""

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, Mlp, ModelSpec, Moe


def spec(config: Config) -> ModelSpec:
    hidden, size = config["hidden_size"], config["intermediate_size"]

    def mixture(name: str) -> Moe:
        router = build.linear(f"{name}.router", hidden, layer=config["num_local_experts"])
        expert = Mlp(
            build.linear(name, hidden, input_linear=2 * size),
            build.linear(name, size, output_linear=hidden),
            build.activation(config),
        )
        return Moe(
            router | build.fused(router, f"{name}.router"),
            config["num_experts_per_tok"],
            renormalize=True,
            expert=build.or_stacked(expert, f"{name}.experts"),
        )

    def layer(index: int, name: str) -> Layer:
        attention = build.attention(
            config, f"{name}.self_attn", index, scale=config["attention_multiplier"]
        )
        moe = mixture(f"{name}.block_sparse_moe")
        scale = config["residual_multiplier"]
        return (
            Block(rms_norm(config, f"{name}.input_layernorm"), attention, scale),
            Block(rms_norm(config, f"{name}.post_attention_layernorm"), moe, scale),
        )

    head = Block(
        rms_norm(config, "model.norm"), build.lm_head(config), 1 / config["logits_scaling"]
    )
    layers = build.layers(config, layer)
    return ModelSpec(build.embedding(config), layers, head, config["embedding_multiplier"])
