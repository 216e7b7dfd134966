"""From a model's spec and weights to ops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from octavo.backends.cpu.kernels.layout import (
    ALL_ROWS,
    LOGIT_ROWS,
    NEEDED_ROWS,
    Matrix,
    groups_in,
)
from octavo.backends.cpu.kernels.pages import Pages
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.kernels.states import States
from octavo.backends.cpu.ops.attention import add_attention
from octavo.backends.cpu.ops.experts import add_experts
from octavo.backends.cpu.ops.gate import PAIR, add_gate
from octavo.backends.cpu.ops.linear import add_linear
from octavo.backends.cpu.ops.norm import Branch, Term, add_norm
from octavo.backends.cpu.ops.qkv import add_qkv
from octavo.backends.cpu.ops.recurrence import add_recurrence
from octavo.backends.cpu.ops.route import add_route
from octavo.backends.cpu.ops.short_conv import add_short_conv
from octavo.backends.cpu.program import Program, Workspace
from octavo.engine.interfaces import Batch
from octavo.models.formats.tensors import Array
from octavo.models.spec import (
    Attention,
    Block,
    GatedDelta,
    Layer,
    LayerInput,
    LayerNorm,
    LmHead,
    Mlp,
    Module,
    Moe,
    Recurrence,
    RmsNorm,
    ShortConv,
)
from octavo.simd.vector import LANES


@dataclass(frozen=True)
class Stage:
    """A layer or the head, ready to run."""

    blocks: Layer
    matrices: Mapping[str, Matrix]  # by role, as `recipes` names them
    pages: Pages | None
    states: States | None = None


class Lowered:
    """Some stages as one program."""

    def __init__(self, workspace: Workspace, hidden_size: int, stages: list[Stage]) -> None:
        self._program, self._size = Program(workspace), hidden_size
        self._residual = workspace.buffer(
            "residual", workspace.max_rows, groups_in(hidden_size), LANES
        )
        self._branch = Branch()
        self.has_head = isinstance(stages[-1].blocks[-1].module, LmHead)
        blocks = [(block, stage) for stage in stages for block in stage.blocks]
        # Past what the cache keeps of a row, only rows with logits matter.
        last_cached = max((n for n, (b, _) in enumerate(blocks) if _is_cached(b)), default=0)
        for index, (block, stage) in enumerate(blocks):
            rows = NEEDED_ROWS if self.has_head and index >= last_cached else ALL_ROWS
            self._outputs = self._add(block, stage, rows)
        if not self.has_head:
            self._norm(None, [])
            self._outputs = self._residual

    def run(self, batch: Batch, residual: Array) -> Array:
        """Logits, or else the new residual: [rows, padded width], until the next call."""
        if (rows := len(residual)) > self._program.max_rows:
            raise ValueError("The batch is larger than the buffers, and kernels check no bounds.")
        self._residual[:rows] = residual.reshape(rows, -1, LANES)
        self._program.run(batch)
        outputs = self._outputs.reshape(len(self._outputs), -1)
        return outputs[: len(batch.logit_rows) if self.has_head else rows]

    def _add(self, block: Block, stage: Stage, rows: int) -> Array:
        assert not isinstance(block.norm, LayerNorm)  # see `pooling.lower`
        lowering = _BlockLowering(self._program, stage, rows, partial(self._norm, block.norm))
        outputs, last, terms = lowering.add(block.module)
        post_epsilon = block.post_norm.epsilon if block.post_norm else 0
        scale = last.matrix.constants.view(np.float32)[0] if block.sum_scale else 1
        whole = Term(outputs, last.matrix.norm_weights, post_epsilon)
        self._branch = Branch(whole, *terms, sum_scale=scale)
        return outputs

    def _norm(self, norm: RmsNorm | None, targets: list[Projection]) -> None:
        epsilon = norm.epsilon if norm else None
        add_norm(self._program, self._residual, self._branch, self._size, epsilon, targets)


class _Output(NamedTuple):
    values: Array
    last: Projection  # which made them
    terms: tuple[Term, Term] = Term(), Term()  # of which they are yet to be made the sum


@dataclass(frozen=True)
class _BlockLowering:
    program: Program
    stage: Stage
    rows: int  # the selection whose outputs matter
    feed: Callable[[list[Projection]], None]  # adds the op that gives those the block's input

    def add(self, module: Module) -> _Output:
        match module:
            case Attention():
                return self._linear(self._attention(module))
            case ShortConv() | Recurrence():
                return self._linear(self._recurrent(module))
            case Mlp():
                self.feed([gate_up := self._gate_up(module)])
                return self._linear(self._gate(module, gate_up, "down"))
            case LayerInput(mlp):
                self.feed([gate_up := self._gate_up(mlp, "layer_input.")])
                return self._linear(self._gate(mlp, gate_up, "layer_input.down", by_token=True))
            case Moe():
                return self._moe(module)
        assert isinstance(module, LmHead)
        self.feed([head := self._projection("lm_head", LOGIT_ROWS)])
        return _Output(add_linear(self.program, head, "logits", module.soft_cap), head)

    def _attention(self, spec: Attention) -> Projection:
        pages = self.stage.pages
        assert pages
        width = 1 if spec.norms_span_heads else pages.groups
        qkv = self._projection("qkv", self.rows if spec.reuses_kv else ALL_ROWS, width)
        self.feed([qkv])
        heads = add_qkv(self.program, spec, qkv, pages)
        add_attention(self.program, spec, heads, last := self._projection("output"))
        return last

    def _recurrent(self, spec: ShortConv | Recurrence) -> Projection:
        assert self.stage.states
        first, last = self._projection("mixer.input", ALL_ROWS), self._projection("mixer.output")
        if isinstance(spec, ShortConv):
            self.feed([first])
            add_short_conv(self.program, self.stage.states, first, last)
        else:
            rates = self._projection("mixer.rates", ALL_ROWS, 1 + isinstance(spec, GatedDelta))
            self.feed([first, rates])
            add_recurrence(self.program, spec, self.stage.states, first, rates, last)
        return last

    def _moe(self, spec: Moe) -> _Output:
        program, router = self.program, self._projection("router")
        gate_up = self._gate_up(spec.expert, "experts.")
        down = self._projection("experts.down", copies=spec.top_k)
        first = self._projection("latent.into") if spec.latent else gate_up
        shared = [self._gate_up(spec.shared_expert)] if spec.shared_expert else []
        self.feed([router, first, *shared])
        logits, common = add_linear(program, router, "router logits"), None
        routing = add_route(program, spec, router.matrix, logits, self.rows)
        if spec.shared_expert:
            common = self._linear(self._gate(spec.shared_expert, shared[0], "down")).values

        def experts(joined: Array | None = None) -> Array:
            return add_experts(program, routing, gate_up, down, spec.expert.activation, joined)

        if spec.latent:
            size, back = spec.expert.gate_up.inputs, self._projection("latent.back")
            add_norm(program, add_linear(program, first, "latent"), Branch(), size, None, [gate_up])
            add_norm(program, experts(), Branch(), size, None, [back])
            outputs = add_linear(program, back, "widened")
            return _Output(outputs, back, (Term(outputs), Term(common)))
        if norms := spec.norms:
            own = Term(experts(), gate_up.matrix.constants, norms.expert_output.epsilon)
            other = Term(common, shared[0].matrix.constants, norms.shared_output.epsilon)
            return _Output(own.values, down, (own, other))
        return _Output(experts(common), down)

    def _gate_up(self, spec: Mlp, prefix: str = "") -> Projection:
        return self._projection(f"{prefix}gate_up", width=PAIR if spec.gated else 1)

    def _gate(
        self, spec: Mlp, gate_up: Projection, role: str, by_token: bool = False
    ) -> Projection:
        add_gate(self.program, gate_up, down := self._projection(role), spec.activation, by_token)
        return down

    def _linear(self, last: Projection) -> _Output:
        return _Output(add_linear(self.program, last, "branch"), last)

    def _projection(
        self, role: str, selection: int | None = None, width: int = 1, copies: int = 1
    ) -> Projection:
        rows = self.rows if selection is None else selection
        return self.program.projection(role, self.stage.matrices[role], rows, width, copies)


def _is_cached(block: Block) -> bool:
    if isinstance(block.module, Attention):
        return not block.module.reuses_kv
    return isinstance(block.module, Recurrence | ShortConv)
