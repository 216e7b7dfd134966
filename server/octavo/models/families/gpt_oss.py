"""gpt-oss: attention with sinks and short windows, and experts with clamped gates."""

from dataclasses import replace

from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, Linear, Mlp, ModelSpec, Moe


def spec(config: Config) -> ModelSpec:
    hidden, size = config["hidden_size"], config["intermediate_size"]

    def stacked(name: str, inputs: int, **outputs: int) -> Linear:
        """Or one by one, as the readers of MXFP4 and GGUF offer them."""
        saved = replace(build.linear(f"{name}.experts", inputs, **outputs), is_transposed=True)
        return saved | build.linear(f"{name}.experts.{{expert}}", inputs, **outputs)

    def mixture(name: str) -> Moe:
        expert = Mlp(
            stacked(name, hidden, gate_up_proj=2 * size),
            stacked(name, size, down_proj=hidden),
            "clamped_silu",
            is_interleaved=True,
        )
        router = build.linear(name, hidden, router=config["num_local_experts"])
        return Moe(router, config["num_experts_per_tok"], renormalize=True, expert=expert)

    def layer(index: int, name: str) -> Layer:
        window, sinks = build.sliding_window(config, index), f"{name}.self_attn.sinks"
        attention = build.attention(config, f"{name}.self_attn", index, window=window, sinks=sinks)
        return build.llama_layer(config, name, attention, mixture(f"{name}.mlp"))

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
