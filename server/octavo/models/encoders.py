"""Embedding and rerank models as specs: BERT and its kin, and decoders with their head replaced."""

from dataclasses import replace

from octavo.diagnostics.errors import UnsupportedModel
from octavo.models import builders as build
from octavo.models.builders import Config, linear
from octavo.models.families import read_spec
from octavo.models.rope import NO_ROPE
from octavo.models.spec import (
    Attention,
    Block,
    Layer,
    LayerNorm,
    Linear,
    Mlp,
    ModelSpec,
    Pool,
    Positions,
)

_BERTS = "bert", "roberta", "xlm-roberta"
_DECODERS = "gemma3_text", "llama", "mistral", "qwen2", "qwen3"


def read_encoder_spec(config: Config) -> ModelSpec:
    if (family := config["model_type"]) not in (*_BERTS, *_DECODERS):
        known = ", ".join(sorted([*_BERTS, *_DECODERS]))
        raise UnsupportedModel(f"the cpu back end pools {known}, but not {family}")
    return _bert(config) if family in _BERTS else _decoder(config)


def _bert(config: Config) -> ModelSpec:
    """BERT norms each block's sum, so each block here begins with the norm of the one before."""
    if (kind := config.get("position_embedding_type") or "absolute") != "absolute":
        raise UnsupportedModel(f"the cpu back end has no {kind} positions")
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads, count = config["num_attention_heads"], config["num_hidden_layers"]
    names = [f"encoder.layer.{index}" for index in range(count)]
    # GELU's tanh form is within 0.0005 of it, which is less than bfloat16 rounds away.
    activation = "gelu_tanh" if config["hidden_act"] == "gelu" else build.activation(config)

    def norm(parent: str) -> LayerNorm:
        return LayerNorm(f"{parent}.LayerNorm", config["layer_norm_eps"])

    def layer(name: str, before: str) -> Layer:
        attention = Attention(
            linear(f"{name}.attention.self", hidden, query=hidden, key=hidden, value=hidden),
            linear(f"{name}.attention.output", hidden, dense=hidden),
            heads,
            heads,
            hidden // heads,
            rope=NO_ROPE,
            scale=(hidden // heads) ** -0.5,
            is_causal=bool(config.get("is_decoder")),
        )
        up = linear(f"{name}.intermediate", hidden, dense=inner)
        mlp = Mlp(up, linear(f"{name}.output", inner, dense=hidden), activation, gated=False)
        return Block(norm(before), attention), Block(norm(f"{name}.attention.output"), mlp)

    def table(name: str, size_key: str) -> Linear:
        return Linear(((f"embeddings.{name}_embeddings", config[size_key]),), hidden)

    if is_bert := config["model_type"] == "bert":
        classifier = linear("pooler", hidden, dense=hidden), _score("classifier", hidden)
    else:
        classifier = (
            linear("classifier", hidden, dense=hidden),
            _score("classifier.out_proj", hidden),
        )
    *befores, last = "embeddings", *(f"{name}.output" for name in names)
    return ModelSpec(
        table("word", "vocab_size"),
        tuple(map(layer, names, befores)),
        Block(norm(last), Pool(classifier, "cls")),
        unused=("pooler.", "embeddings.position_ids"),
        positions=Positions(
            table("position", "max_position_embeddings"),
            table("token_type", "type_vocab_size"),
            None if is_bert else config["pad_token_id"],
        ),
    )


def _decoder(config: Config) -> ModelSpec:
    as_causal = {"architectures": None, "use_bidirectional_attention": False, "is_causal": True}
    spec, is_gemma_encoder = (
        read_spec(config | as_causal),
        config.get("use_bidirectional_attention"),
    )

    def directed(block: Block) -> Block:
        if not isinstance(attention := block.module, Attention):
            return block
        if config.get("is_causal") is False and attention.window and not is_gemma_encoder:
            raise UnsupportedModel("the cpu back end has no such bidirectional window")
        is_causal = not is_gemma_encoder and config.get("is_causal") is not False
        return replace(block, module=replace(attention, is_causal=is_causal))

    head = Pool((_score("score", spec.hidden_size),), "lasttoken")
    layers = tuple(tuple(map(directed, layer)) for layer in spec.layers)
    return replace(spec, layers=layers, head=Block(spec.head.norm, head))


def _score(name: str, inputs: int) -> Linear:
    return Linear(((name, 1),), inputs)
