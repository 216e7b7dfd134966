"""From a model's spec and weights to ops."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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
        program, norm, terms = self._program, block.norm, []
        assert not isinstance(norm, LayerNorm)  # see `pooling.lower`

        def projection(
            role: str, selection: int = rows, width: int = 1, copies: int = 1
        ) -> Projection:
            return program.projection(role, stage.matrices[role], selection, width, copies)

        def gate_up_of(spec: Mlp, prefix: str = "") -> Projection:
            return projection(f"{prefix}gate_up", width=PAIR if spec.gated else 1)

        def mlp(spec: Mlp, gate_up: Projection, down: Projection, by_token: bool = False) -> Array:
            add_gate(program, gate_up, down, spec.activation, by_token)
            return add_linear(program, down, "branch")

        match block.module:
            case Attention() as spec:
                assert stage.pages
                width = 1 if spec.norms_span_heads else stage.pages.groups
                qkv = projection("qkv", rows if spec.reuses_kv else ALL_ROWS, width)
                self._norm(norm, [qkv])
                heads = add_qkv(program, spec, qkv, stage.pages)
                add_attention(program, spec, heads, last := projection("output"))
                outputs = add_linear(program, last, "branch")
            case ShortConv():
                assert stage.states
                self._norm(norm, [first := projection("mixer.input", ALL_ROWS)])
                add_short_conv(program, stage.states, first, last := projection("mixer.output"))
                outputs = add_linear(program, last, "branch")
            case Recurrence() as spec:
                assert stage.states
                first, last = projection("mixer.input", ALL_ROWS), projection("mixer.output")
                rates = projection("mixer.rates", ALL_ROWS, 1 + isinstance(spec, GatedDelta))
                self._norm(norm, [first, rates])
                add_recurrence(program, spec, stage.states, first, rates, last)
                outputs = add_linear(program, last, "branch")
            case Mlp() as spec:
                self._norm(norm, [gate_up := gate_up_of(spec)])
                outputs = mlp(spec, gate_up, last := projection("down"))
            case LayerInput() as spec:
                self._norm(norm, [gate_up := gate_up_of(spec.mlp, "layer_input.")])
                last = projection("layer_input.down")
                outputs = mlp(spec.mlp, gate_up, last, by_token=True)
            case Moe() as spec:
                router, gate_up = projection("router"), gate_up_of(spec.expert, "experts.")
                shared = [gate_up_of(spec.shared_expert)] if spec.shared_expert else []
                self._norm(norm, [router, gate_up, *shared])
                logits = add_linear(program, router, "router logits")
                routing = add_route(program, spec, router.matrix, logits, rows)
                common = None
                if spec.shared_expert:
                    common = mlp(spec.shared_expert, shared[0], projection("down"))
                last = projection("experts.down", copies=spec.top_k)
                joined = None if spec.norms else common
                outputs = add_experts(
                    program, routing, gate_up, last, spec.expert.activation, joined
                )
                if apart := spec.norms:
                    terms = [
                        Term(outputs, gate_up.matrix.constants, apart.expert_output.epsilon),
                        Term(common, shared[0].matrix.constants, apart.shared_output.epsilon),
                    ]
            case LmHead() as spec:
                self._norm(norm, [last := projection("lm_head", LOGIT_ROWS)])
                outputs = add_linear(program, last, "logits", spec.soft_cap)
        post_epsilon = block.post_norm.epsilon if block.post_norm else 0
        self._branch = Branch(Term(outputs, last.matrix.norm_weights, post_epsilon), *terms)
        if block.sum_scale:
            self._branch = replace(
                self._branch, sum_scale=last.matrix.constants.view(np.float32)[0]
            )
        return outputs

    def _norm(self, norm: RmsNorm | None, targets: list[Projection]) -> None:
        epsilon = norm.epsilon if norm else None
        add_norm(self._program, self._residual, self._branch, self._size, epsilon, targets)


def _is_cached(block: Block) -> bool:
    if isinstance(block.module, Attention):
        return not block.module.reuses_kv
    return isinstance(block.module, Recurrence | ShortConv)
