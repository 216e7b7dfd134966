"""From an embedding or rerank model's spec and weights to ops."""

from collections.abc import Mapping, Sequence

from octavo.backends.cpu.kernels.layout import ALL_ROWS, NEEDED_ROWS, groups_in
from octavo.backends.cpu.kernels.projection import Projection
from octavo.backends.cpu.ops import layer_norm
from octavo.backends.cpu.ops.gate import PAIR, add_gate
from octavo.backends.cpu.ops.linear import add_linear
from octavo.backends.cpu.ops.norm import Branch, Term, add_norm
from octavo.backends.cpu.ops.rotate import add_rotate
from octavo.backends.cpu.ops.whole_attention import add_whole_attention
from octavo.backends.cpu.program import Program, Workspace
from octavo.backends.cpu.weights import Matrices
from octavo.engine.interfaces import Batch
from octavo.models.formats.tensors import Array
from octavo.models.spec import Attention, Block, Layer, LayerNorm, Mlp, Pool
from octavo.simd.vector import LANES

# By name, those whose weights no matrix takes in: float32 [weights and biases, padded width].
Norms = Mapping[str | None, Array]


class LoweredEncoder:
    """Some stages as one program, which takes whole texts."""

    def __init__(
        self,
        workspace: Workspace,
        size: int,
        stages: Sequence[tuple[Layer, Matrices]],
        norms: Norms,
    ) -> None:
        self._program, self._size, self._norms = Program(workspace), size, norms
        self.residual = workspace.buffer("residual", workspace.max_rows, groups_in(size), LANES)
        self._branch = Term()
        for index, (blocks, matrices) in enumerate(stages):
            # Past the last layer's keys and values, only the rows that are pooled matter.
            rows = NEEDED_ROWS if index >= len(stages) - 2 else ALL_ROWS
            for block in blocks:
                self._add(block, matrices, rows)
        self._add_branch()

    def run(self, batch: Batch) -> Array:
        """Works on `residual` in place, and returns it as [rows, padded width]."""
        if (rows := len(batch.positions)) > self._program.max_rows:
            raise ValueError("The batch is larger than the buffers, and kernels check no bounds.")
        self._program.run(batch)
        return self.residual[:rows].reshape(rows, -1)

    def _add(self, block: Block, matrices: Matrices, rows: int) -> None:
        program = self._program

        def projection(role: str, selection: int = rows, width: int = 1) -> Projection:
            return program.projection(role, matrices[role], selection, width)

        match block.module:
            case Attention() as spec:
                self._norm(block, [qkv := projection("qkv", ALL_ROWS)], ALL_ROWS)
                heads = add_linear(program, qkv, "heads")
                if spec.rope.frequencies:
                    add_rotate(program, spec, heads, qkv.matrix.norm_weights)
                add_whole_attention(program, spec, heads, last := projection("output"))
            case Mlp() as spec:
                gate_up = projection("gate_up", width=PAIR if spec.gated else 1)
                self._norm(block, [gate_up], rows)
                add_gate(program, gate_up, last := projection("down"), spec.activation)
            case _:
                self._norm(block, [], rows)
                return
        epsilon = block.post_norm.epsilon if block.post_norm else 0
        self._branch = Term(add_linear(program, last, "branch"), last.matrix.norm_weights, epsilon)

    def _norm(self, block: Block, targets: list[Projection], rows: int) -> None:
        norm = block.norm
        assert norm
        if is_in_place(block):
            if not (is_centered := isinstance(norm, LayerNorm)):
                self._add_branch()
            where = rows, self.residual, self._branch.values, self._norms[norm.name]
            arguments = self._size, norm.epsilon, is_centered, *where, targets, len(targets)
            layer_norm.add_layer_norm(self._program, layer_norm.LayerNorm(*arguments))
        else:
            branch = Branch(self._branch)
            add_norm(self._program, self.residual, branch, self._size, norm.epsilon, targets)
        self._branch = Term()

    def _add_branch(self) -> None:
        if self._branch.values is not None:
            add_norm(self._program, self.residual, Branch(self._branch), self._size, None, [])
            self._branch = Term()


def is_in_place(block: Block) -> bool:
    """Whether its norm replaces the residual stream, and so needs weights of its own."""
    return isinstance(block.norm, LayerNorm) or isinstance(block.module, Pool)
