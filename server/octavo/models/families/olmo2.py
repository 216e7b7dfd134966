"""OLMo 2: norms follow each module, and one spans all query heads and one all key heads."""

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models import builders as build
from octavo.models.builders import Config, rms_norm
from octavo.models.spec import Block, Layer, ModelSpec


def spec(config: Config) -> ModelSpec:
    def layer(index: int, name: str) -> Layer:
        norms = build.qk_norms(config, f"{name}.self_attn")
        attention = build.attention(
            config, f"{name}.self_attn", index, qk_norms=norms, norms_span_heads=True
        )
        if attention.head_size % 64:
            raise UnsupportedModel(
                "the cpu back end needs OLMo's heads to be a multiple of 64 wide"
            )
        mlp = build.mlp(config, f"{name}.mlp")
        return (
            Block(None, attention, post_norm=rms_norm(config, f"{name}.post_attention_layernorm")),
            Block(None, mlp, post_norm=rms_norm(config, f"{name}.post_feedforward_layernorm")),
        )

    head = Block(rms_norm(config, "model.norm"), build.lm_head(config))
    return ModelSpec(build.embedding(config), build.layers(config, layer), head)
