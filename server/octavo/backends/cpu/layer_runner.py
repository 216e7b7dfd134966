"""Runs one layer at a time on a few whole sequences, for preparing a model and checking kernels."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from octavo.backends.cpu.cache_layout import CacheLayout
from octavo.backends.cpu.kernels.layout import Matrix
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS, Pages
from octavo.backends.cpu.lower import Lowered, Stage
from octavo.backends.cpu.panels import widen_bfloat16
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.weights import Matrices
from octavo.engine.cache.groups import Recurrent
from octavo.engine.interfaces import Batch, Chunk, StatePlan, StatePlans, Stop
from octavo.models.formats.tensors import Array
from octavo.models.spec import Attention, Layer
from octavo.simd.vector import LANES


def plan_in_place(size: Recurrent, first_block: int, past: int, end: int) -> StatePlan | None:
    """For a sequence with no drafts or snapshots, which has the blocks from `first_block` on."""
    blocks = np.arange(size.state_blocks + size.recent_blocks, dtype=np.int32) + first_block
    state, recent = np.split(blocks, [size.state_blocks])
    positions = sorted({n // BLOCK_TOKENS * BLOCK_TOKENS for n in (past, end)})
    return StatePlan(recent, [Stop(position, state) for position in positions]) if size else None


class LayerRunner:
    def __init__(
        self,
        workspace: Workspace,
        hidden_size: int,
        sequences: list[list[int]],
        wanted: list[list[int]] | None = None,
    ) -> None:
        """`wanted` has each sequence's positions that get logits, if not all do."""
        self._workspace, self._hidden_size = workspace, hidden_size
        self._shared: dict[tuple[Hashable, str], Pages] = {}
        self._sequences = len(sequences)
        chunks, self._block_count = [], 0
        for number, tokens in enumerate(sequences):
            blocks = self._block_count + np.arange(-(-len(tokens) // BLOCK_TOKENS))
            chunks.append(
                Chunk(tokens, 0, blocks, wanted[number] if wanted else range(len(tokens)))
            )
            self._block_count += len(blocks)
        self.batch = Batch.of(chunks, BLOCK_TOKENS)

    def run(
        self,
        layer: Layer,
        matrices: Matrices,
        cache_format: str,
        residual: Array,
        stream: Hashable = None,
    ) -> Array:
        """The residual after it or, for the head, logits in a buffer that is used again.

        A layer that reuses keys and values gets those that the same `stream` left.
        """
        lowered = self.lower(layer, matrices, cache_format, stream)
        outputs = lowered.run(self._batch_for(layer), residual)
        return outputs if lowered.has_head else outputs.copy()

    def fork(self, stream: Hashable, new: Hashable) -> None:
        """The new stream goes on from the keys and values that the other has left."""
        self._shared |= {(new, name): x for (own, name), x in self._shared.items() if own == stream}

    def lower(
        self, layer: Layer, matrices: Matrices, cache_format: str, stream: Hashable = None
    ) -> Lowered:
        layout = CacheLayout([layer], [cache_format])
        count = self._block_count + self._sequences * layout.recurrent.most_blocks
        blocks = self._workspace.buffer(cache_format, count, layout.block_bytes, dtype=np.uint8)
        pages = layout.pages(blocks, 0)
        for module in (block.module for block in layer):
            if isinstance(module, Attention) and module.kv_name:
                if own := layout.pages(layout.allocate(self._block_count), 0):
                    self._shared[stream, module.kv_name] = own
                pages = self._shared[stream, module.kv_name]
        stage = Stage(layer, matrices, pages, layout.states(blocks, 0))
        return Lowered(self._workspace, self._hidden_size, [stage])

    def _batch_for(self, layer: Layer) -> Batch:
        size = CacheLayout([layer], ["bf16"]).recurrent
        plans = [plan_in_place(size, n * size.most_blocks, 0, 0) for n in range(self._sequences)]
        return replace(self.batch, states=StatePlans.of([plan for plan in plans if plan]))

    def last_input(self, role: str, matrix: Matrix) -> Array:
        """What that bfloat16 matrix was given in the workspace's last run: [tokens, channels]."""
        operands, rows = self._workspace.operands(role, matrix), len(self.batch.positions)
        shape = matrix.groups, rows, LANES
        if self._workspace.kernels.instruction_set.bfloat16:
            values = widen_bfloat16(np.ndarray(shape, np.uint16, operands))
        else:
            values = np.ndarray(shape, np.float32, operands)
        return values.swapaxes(0, 1).reshape(rows, -1)
