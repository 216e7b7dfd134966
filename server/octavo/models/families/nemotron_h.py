"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from octavo.models import builders as build
from octavo.models.builders import Config
from octavo.models.rope import NO_ROPE
from octavo.models.spec import (
    Block,
    Convolution,
    Layer,
    LmHead,
    Mlp,
    ModelSpec,
    Module,
    Moe,
    RmsNorm,
)


def spec(config: Config) -> ModelSpec:
    hidden, kinds = config["hidden_size"], config["layers_block_type"]

    def norm(name: str) -> RmsNorm:
        return RmsNorm(name, config["layer_norm_epsilon"])

    def mlp(name: str, size_key: str, width: int = hidden) -> Mlp:
        up = build.linear(name, width, up_proj=config[size_key])
        down = build.linear(name, config[size_key], down_proj=width)
        return Mlp(up, down, build.activation(config, "mlp_hidden_act"), gated=False)

    def mixture(name: str) -> Moe:
        build.expect(config, n_group=config["topk_group"])
        latent = config.get("moe_latent_size")
        expert = mlp(f"{name}.experts.{{expert}}", "moe_intermediate_size", latent or hidden)
        return Moe(
            build.linear(name, hidden, gate=config["n_routed_experts"]),
            config["num_experts_per_tok"],
            renormalize=config["norm_topk_prob"],
            expert=build.or_stacked(expert, f"{name}.experts"),
            shared_expert=mlp(f"{name}.shared_experts", "moe_shared_expert_intermediate_size"),
            scoring="sigmoid",
            selection_bias=f"{name}.gate.e_score_correction_bias",
            scale=config["routed_scaling_factor"],
            latent=latent
            and (
                build.linear(name, hidden, fc1_latent_proj=latent),
                build.linear(name, latent, fc2_latent_proj=hidden),
            ),
        )

    def mixer(index: int, name: str) -> Module:
        match kinds[index]:
            case "linear_attention" | "mamba":
                build.expect(config, mamba_hidden_act="silu")
                return build.mamba2(
                    config,
                    name,
                    Convolution(f"{name}.conv1d", config["conv_kernel"], config["use_conv_bias"]),
                    norm(f"{name}.norm"),
                    heads=(config["mamba_num_heads"], config["mamba_head_dim"]),
                    keys=(config["n_groups"], config["ssm_state_size"]),
                    norm_groups=config["n_groups"],
                )
            case "moe":
                return mixture(name)
            case "mlp":
                return mlp(name, "intermediate_size")
        return build.attention(config, name, index, rope=NO_ROPE)

    def layer(index: int, name: str) -> Layer:
        return (Block(norm(f"{name}.norm"), mixer(index, f"{name}.mixer")),)

    table = build.linear("model", hidden, embeddings=config["vocab_size"])
    head = Block(norm("model.norm_f"), LmHead(build.fused(table, "lm_head")))
    table |= build.fused(table, "model.embedding")  # as transformers saves it
    return ModelSpec(table, build.layers(config, layer), head)
