"""Mixtral: Mistral with experts."""

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, Mlp, ModelSpec, Moe


def spec(config: Config) -> ModelSpec:
    hidden, size = config["hidden_size"], config["intermediate_size"]

    def mixture(name: str, stacked_name: str) -> Moe:
        router = build.linear(name, hidden, gate=config["num_local_experts"])
        expert = Mlp(
            build.linear(f"{name}.experts.{{expert}}", hidden, w1=size, w3=size),
            build.linear(f"{name}.experts.{{expert}}", size, w2=hidden),
            build.activation(config),
        )
        return Moe(
            router | build.fused(router, f"{stacked_name}.gate"),
            config["num_experts_per_tok"],
            renormalize=True,
            expert=build.or_stacked(expert, f"{stacked_name}.experts"),
        )

    def layer(index: int, name: str) -> Layer:
        window = build.sliding_window(config, index)
        attention = build.attention(config, f"{name}.self_attn", index, window=window)
        moe = mixture(f"{name}.block_sparse_moe", f"{name}.mlp")
        return build.llama_layer(config, name, attention, moe)

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
