"""A model as data: what it computes, and which of a checkpoint's tensors it computes with."""

from dataclasses import dataclass, replace
from typing import Literal

from octavo.models.rope import Rope

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Linear:
    """A matrix, with a bias if the checkpoint has one. `a | b` is `b` where `a` is not stored.

    Experts' matrices have "{expert}" in their names, or else lie along their tensor's first axis.
    """

    parts: tuple[tuple[str, int], ...]  # each module's name and outputs; they are concatenated
    inputs: int
    otherwise: "Linear | None" = None

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.parts)

    def __or__(self, other: "Linear") -> "Linear":
        return replace(self, otherwise=self.otherwise | other if self.otherwise else other)


@dataclass(frozen=True)
class RmsNorm:
    name: str
    epsilon: float
    offset: float = 0  # added to the stored weights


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


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    gate_up: Linear
    down: Linear
    activation: Activation


@dataclass(frozen=True)
class Moe:
    """A mixture of experts. Each token takes the `top_k` of a softmax over `router`."""

    router: Linear
    top_k: int
    renormalize: bool  # so that the chosen experts' weights sum to one
    expert: Mlp
    shared_expert: Mlp | None = None  # which every token takes
    shared_gate: Linear | None = None  # one output, whose sigmoid weighs the shared expert

    @property
    def experts(self) -> int:
        return self.router.outputs


@dataclass(frozen=True)
class LmHead:
    linear: Linear
    soft_cap: float | None = None


Module = Attention | Mlp | Moe | LmHead


@dataclass(frozen=True)
class Block:
    """post_norm(scale * module(norm(x))): added to x, or else the model's output."""

    norm: RmsNorm
    module: Module
    scale: float = 1
    post_norm: RmsNorm | None = None


Layer = tuple[Block, ...]  # at most one block of each kind


@dataclass(frozen=True)
class ModelSpec:
    embedding: Linear  # a row for each token
    layers: tuple[Layer, ...]
    head: Block
    embedding_scale: float = 1

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs

    @property
    def hidden_size(self) -> int:
        return self.embedding.inputs

    @property
    def stages(self) -> tuple[Layer, ...]:
        """The layers, and then the head as one more."""
        return *self.layers, (self.head,)

    @property
    def modules(self) -> list[Module]:
        return [block.module for stage in self.stages for block in stage]
