"""From a model's spec and weights to ops."""

from collections.abc import Mapping
from dataclasses import dataclass

from octavo.backends.cpu.kernels.layout import (
    ALL_ROWS,
    LOGIT_ROWS,
    NEEDED_ROWS,
    Matrix,
    groups_in,
)
from octavo.backends.cpu.kernels.pages import Pages
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.ops.attention import add_attention
from octavo.backends.cpu.ops.experts import add_experts
from octavo.backends.cpu.ops.gate import PAIR, add_gate
from octavo.backends.cpu.ops.linear import add_linear
from octavo.backends.cpu.ops.norm import Branch, add_norm
from octavo.backends.cpu.ops.qkv import add_qkv
from octavo.backends.cpu.ops.route import add_route
from octavo.backends.cpu.program import Program, Workspace
from octavo.engine.interfaces import Batch
from octavo.models.formats.tensors import Array
from octavo.models.spec import Attention, Block, Layer, LmHead, Mlp, Moe
from octavo.simd.vector import LANES


@dataclass(frozen=True)
class Stage:
    """A layer or the head, ready to run."""

    blocks: Layer
    matrices: Mapping[str, Matrix]  # by role, as `convert` names them
    pages: Pages | None


class Lowered:
    """Some stages as one program."""

    def __init__(self, workspace: Workspace, hidden_size: int, stages: list[Stage]) -> None:
        self._program, self._size = Program(workspace), hidden_size
        self._residual = workspace.buffer(
            "residual", workspace.max_rows, groups_in(hidden_size), LANES
        )
        self._branch = Branch()
        self.has_head = isinstance(stages[-1].blocks[-1].module, LmHead)
        for index, stage in enumerate(stages):
            # Past the last layer's keys and values, only rows with logits matter.
            is_last_layer = self.has_head and index == len(stages) - 2
            for block in stage.blocks:
                self._outputs = self._add(block, stage, NEEDED_ROWS if is_last_layer else ALL_ROWS)
        if not self.has_head:
            self._norm(0, [])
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
        program, epsilon = self._program, block.norm.epsilon

        def projection(
            role: str, selection: int = rows, width: int = 1, copies: int = 1
        ) -> Projection:
            return program.projection(role, stage.matrices[role], selection, width, copies)

        def mlp(spec: Mlp, gate_up: Projection, down: Projection) -> Array:
            add_gate(program, gate_up, down, spec.activation)
            return add_linear(program, down, "branch")

        match block.module:
            case Attention() as spec:
                assert stage.pages
                qkv, last = projection("qkv", ALL_ROWS, stage.pages.groups), projection("output")
                self._norm(epsilon, [qkv])
                queries = add_qkv(program, spec, qkv, stage.pages)
                add_attention(program, spec, queries, stage.pages, last)
                outputs = add_linear(program, last, "branch")
            case Mlp() as spec:
                self._norm(epsilon, [gate_up := projection("gate_up", width=PAIR)])
                outputs = mlp(spec, gate_up, last := projection("down"))
            case Moe() as spec:
                router, gate_up = projection("router"), projection("experts.gate_up", width=PAIR)
                shared = [projection("gate_up", width=PAIR)] if spec.shared_expert else []
                self._norm(epsilon, [router, gate_up, *shared])
                logits = add_linear(program, router, "router logits")
                routing = add_route(program, spec, logits, rows)
                common = None
                if spec.shared_expert:
                    common = mlp(spec.shared_expert, shared[0], projection("down"))
                last = projection("experts.down", copies=spec.top_k)
                outputs = add_experts(
                    program, routing, gate_up, last, spec.expert.activation, common
                )
            case LmHead() as spec:
                self._norm(epsilon, [last := projection("lm_head", LOGIT_ROWS)])
                outputs = add_linear(program, last, "logits", spec.soft_cap)
        post_epsilon = block.post_norm.epsilon if block.post_norm else 0
        self._branch = Branch(outputs, last.matrix.norm_weights, post_epsilon)
        return outputs

    def _norm(self, epsilon: float, targets: list[Projection]) -> None:
        add_norm(self._program, self._residual, self._branch, self._size, epsilon, targets)
