"""Qwen3 with experts, in all layers or some."""

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec, Moe


def spec(config: Config) -> ModelSpec:
    hidden, experts = (
        config["hidden_size"],
        config.get("num_experts") or config["num_local_experts"],
    )

    def mixture(name: str) -> Moe:
        expert = build.mlp(config, f"{name}.experts.{{expert}}", "moe_intermediate_size")
        return Moe(
            build.linear(name, hidden, gate=experts),
            config["num_experts_per_tok"],
            renormalize=config["norm_topk_prob"],
            expert=build.or_stacked(expert, f"{name}.experts"),
        )

    def layer(index: int, name: str) -> Layer:
        attention = build.attention(
            config,
            f"{name}.self_attn",
            index,
            window=build.sliding_window(config, index),
            qk_norms=build.qk_norms(config, f"{name}.self_attn"),
        )
        is_dense = index in config["mlp_only_layers"] or (index + 1) % config["decoder_sparse_step"]
        ffn = build.mlp(config, f"{name}.mlp") if is_dense else mixture(f"{name}.mlp")
        return (
            Block(rms_norm(config, f"{name}.input_layernorm"), attention),
            Block(rms_norm(config, f"{name}.post_attention_layernorm"), ffn),
        )

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
