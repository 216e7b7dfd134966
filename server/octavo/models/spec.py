"""A model as data: what it computes, and which of a checkpoint's tensors it computes with."""

from dataclasses import dataclass, replace
from typing import Literal

from octavo.models.rope import Rope

# "clamped_silu" is gpt-oss's: it also clamps the gate's other factor, and adds one to it.
Activation = Literal["silu", "gelu_tanh", "relu2", "clamped_silu"]


@dataclass(frozen=True)
class Linear:
    """A matrix, with a bias if the checkpoint has one. `a | b` is `b` where `a` is not stored.

    Experts' matrices have "{expert}" in their names, or else lie along their tensor's first axis.
    """

    parts: tuple[tuple[str, int], ...]  # each module's name and outputs; they are concatenated
    inputs: int
    otherwise: "Linear | None" = None
    is_transposed: bool = False  # stored as [inputs, outputs]

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    def __or__(self, other: "Linear") -> "Linear":
        return replace(self, otherwise=self.otherwise | other if self.otherwise else other)


@dataclass(frozen=True)
class RmsNorm:
    name: str | None  # None if it has no weights
    epsilon: float
    offset: float = 0  # added to the stored weights
    scale: float = 1  # which then multiplies them


@dataclass(frozen=True)
class LayerNorm:
    """As in BERT, its result also replaces the residual stream."""

    name: str
    epsilon: float


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None  # tokens that a query sees, itself included
    soft_cap: float | None = None
    qk_norms: tuple[RmsNorm, RmsNorm] | None = None  # of each query head and each key head
    norms_span_heads: bool = False  # or else one norm covers all queries, and one all keys
    value_norm: RmsNorm | None = None  # of each head; only beside `qk_norms`
    has_gate: bool = False  # each query head is followed by one whose sigmoid weighs its output
    sinks: str | None = None  # a score for each head, which joins the softmax with no value
    kv_name: str | None = None  # under which layers share their keys and values
    reuses_kv: bool = False  # those of an earlier layer, so `qkv` makes only queries
    is_causal: bool = True  # else a query also sees later tokens, as far as its window reaches


@dataclass(frozen=True)
class Convolution:
    """Causal, and of each channel by itself."""

    name: str
    width: int
    has_bias: bool


@dataclass(frozen=True)
class ShortConv:
    """output(c * convolution(b * x)), where `input` makes b, c and x."""

    input: Linear
    convolution: Convolution
    output: Linear


@dataclass(frozen=True)
class Recurrence:
    """Each head keeps a matrix that decays, takes in a key and a value, and answers a query.

    Queries, keys and values first go through a convolution and SiLU. Answers are gated and normed.
    """

    input: Linear  # makes queries, keys, values and gates
    rates: Linear  # makes what sets a token's decay, and how strongly it is written
    convolution: Convolution
    name: str  # of the module that has `A_log`, `dt_bias` and perhaps `D`
    norm: RmsNorm
    output: Linear
    heads: int
    key_heads: int  # which queries have too
    key_size: int
    value_size: int


@dataclass(frozen=True)
class GatedDelta(Recurrence):
    """What is written is the value less what the matrix already answers to the key."""

    is_grouped: bool  # outputs come for each key head in turn, and not for each kind


@dataclass(frozen=True)
class Mamba2(Recurrence):
    """Keys and queries are its B and C. `input` and `rates` are parts of one matrix."""

    norm_groups: int


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)) or, unless `gated`, down(activation(up(x)))"""

    gate_up: Linear
    down: Linear
    activation: Activation
    gated: bool = True
    is_interleaved: bool = False  # the gate's outputs and up's alternate


@dataclass(frozen=True)
class LayerInput:
    """Gemma's per-layer embeddings: an MLP whose second factor depends only on the token.

    That factor is norm(projection(embedding[token])) + table[token] * table_scale.
    """

    mlp: Mlp
    embedding: Linear
    projection: Linear  # this and the table serve all layers, side by side
    norm: RmsNorm
    table: Linear
    table_scale: float
    layer: int


@dataclass(frozen=True)
class MoeNorms:
    """For a shared expert that stands apart from the others, and alone reads the block's norm."""

    router_input: RmsNorm
    expert_input: RmsNorm
    shared_output: RmsNorm
    expert_output: RmsNorm


@dataclass(frozen=True)
class Moe:
    """A mixture of experts. Each token takes the `top_k` by the scores of `router`."""

    router: Linear
    top_k: int
    renormalize: bool  # so that the chosen experts' weights sum to one
    expert: Mlp
    shared_expert: Mlp | None = None  # which every token takes
    shared_gate: Linear | None = None  # one output, whose sigmoid weighs the shared expert
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: str | None = None  # added to the scores for choosing, but not for weighing
    scale: float = 1  # of the chosen experts' weights
    expert_scales: str | None = None  # and a factor for each expert
    norms: MoeNorms | None = None
    latent: tuple[Linear, Linear] | None = None  # into a narrower space for the experts, and back

    @property
    def experts(self) -> int:
        return self.router.outputs


@dataclass(frozen=True)
class LmHead:
    linear: Linear
    soft_cap: float | None = None


@dataclass(frozen=True)
class Pool:
    """In an LM head's place: a vector for each text, which `models.pooler` makes."""

    classifier: tuple[Linear, ...]  # of a model that has one, with tanh between them
    token: Literal["cls", "lasttoken"]  # that the classifier reads


Module = Attention | ShortConv | Recurrence | Mlp | LayerInput | Moe | LmHead | Pool


@dataclass(frozen=True)
class Block:
    """post_norm(scale * module(norm(x))): added to x, or else the model's output."""

    norm: RmsNorm | LayerNorm | None
    module: Module
    scale: float = 1
    post_norm: RmsNorm | None = None
    sum_scale: str | None = None  # a tensor of one value, which multiplies the sum with x


Layer = tuple[Block, ...]  # at most one block of each kind


@dataclass(frozen=True)
class Positions:
    """Learned embeddings, which are added to the tokens'."""

    table: Linear
    token_types: Linear
    padding_id: int | None  # if given, positions count from one past it


@dataclass(frozen=True)
class ModelSpec:
    embedding: Linear  # a row for each token
    layers: tuple[Layer, ...]
    head: Block
    embedding_scale: float = 1
    unused: tuple[str, ...] = ()  # modules that a checkpoint may hold to no purpose
    positions: Positions | None = None

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs

    @property
    def hidden_size(self) -> int:
        return self.embedding.inputs

    @property
    def is_tied(self) -> bool:
        """By the config. A checkpoint may still hold a head apart from its embedding table."""
        return self.embedding.otherwise is not None

    @property
    def stages(self) -> tuple[Layer, ...]:
        """The layers, and then the head as one more."""
        return *self.layers, (self.head,)

    @property
    def modules(self) -> list[Module]:
        return [block.module for stage in self.stages for block in stage]
