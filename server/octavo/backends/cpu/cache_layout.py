"""Where each layer's keys and values, or its recurrent state, lie in the blocks of the KV cache.

Layers with the same window form cache groups of about one size. A block belongs to one group at a
time and holds 16 tokens of each of its layers, so that all groups can draw on one pool. A
sequence's recurrent state is spread over blocks of that pool too.
"""

from collections.abc import Sequence

import numpy as np

from octavo.backends.cpu.kernels.layout import groups_in
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS, CACHE_FORMATS, Pages, page_bytes
from octavo.backends.cpu.kernels.states import CELL_BYTES, States
from octavo.backends.cpu.ops.recurrence import recurrence_cells
from octavo.backends.cpu.ops.short_conv import short_conv_cells
from octavo.engine.cache.groups import NOT_RECURRENT, CacheGroup, Full, Recurrent, Window
from octavo.engine.interfaces import Batch
from octavo.models.formats.tensors import Array
from octavo.models.spec import Attention, Layer, Recurrence, ShortConv
from octavo.simd.memory import allocate

_MOST_GROUPS = 16  # each costs the engine a block table


class CacheLayout:
    def __init__(self, layers: Sequence[Layer], formats: Sequence[str]) -> None:
        """`formats` has one for each layer."""
        attention = {
            index: block.module
            for index, layer in enumerate(layers)
            for block in layer
            if isinstance(block.module, Attention)
        }
        grouped = _group(
            {index: spec.window for index, spec in attention.items() if not spec.reuses_kv}
        )
        self.groups: tuple[CacheGroup, ...] = tuple(
            Window(window) if window else Full() for window, _ in grouped
        ) or (Full(),)
        self.block_bytes = 0
        self._places: dict[int, tuple[int, int, tuple[int, int, int, int]]] = {}
        for number, (_, members) in enumerate(grouped):
            offset = 0
            for index in members:
                code, heads = CACHE_FORMATS[formats[index]], attention[index].kv_heads
                groups = groups_in(attention[index].head_size)
                size = page_bytes(code, groups)
                self._places[index] = number, offset, (code, heads, groups, size)
                offset += heads * size
            self.block_bytes = max(self.block_bytes, offset)
        sources = {spec.kv_name: n for n, spec in attention.items() if not spec.reuses_kv}
        for index, spec in attention.items():
            if spec.reuses_kv and spec.kv_name in sources:
                self._places[index] = self._places[sources[spec.kv_name]]
        self._first_cells: dict[int, tuple[int, int]] = {}
        self.recurrent = self._place_states(layers)
        self.token_bytes = len(self.groups) * self.block_bytes // BLOCK_TOKENS
        shapes = {shape for _, _, shape in self._places.values()}
        self._is_mixed = bool(self.recurrent) or (len(self.groups) > 1 and len(shapes) > 1)

    def _place_states(self, layers: Sequence[Layer]) -> Recurrent:
        saved = recent = 0
        for index, module in (
            (n, block.module) for n, layer in enumerate(layers) for block in layer
        ):
            if isinstance(module, Recurrence | ShortConv):
                self._first_cells[index] = saved, recent
                cells = (
                    short_conv_cells(module)
                    if isinstance(module, ShortConv)
                    else recurrence_cells(module)
                )
                saved, recent = saved + cells.saved, recent + cells.recent
        if not saved:
            return NOT_RECURRENT
        self.block_bytes = max(self.block_bytes, CELL_BYTES)
        per_block = self.block_bytes // CELL_BYTES
        return Recurrent(-(-saved // per_block), -(-recent // per_block))

    def allocate(self, block_count: int) -> Array:
        return allocate((block_count, self.block_bytes), np.uint8)

    def pages(self, blocks: Array, layer: int) -> Pages | None:
        if layer not in self._places:
            return None
        number, offset, shape = self._places[layer]
        return Pages(*shape, blocks.reshape(-1)[offset:], self.block_bytes, number)

    def states(self, blocks: Array, layer: int) -> States | None:
        if layer not in self._first_cells:
            return None
        sizes = self.recurrent.state_blocks, self.recurrent.recent_blocks
        return States(blocks, self.block_bytes, *sizes, *self._first_cells[layer])

    def clear_new_blocks(self, blocks: Array, batch: Batch) -> None:
        """Attention multiplies a page's unwritten tokens by zero, and what a state, or a group
        with other formats, left there could be read as NaN."""
        if self._is_mixed:
            rows = np.flatnonzero(batch.positions % BLOCK_TOKENS == 0)
            columns = batch.table_starts()[rows] + batch.positions[rows] // BLOCK_TOKENS
            blocks[batch.block_ids.reshape(len(self.groups), -1)[:, columns]] = 0


def _group(windows: dict[int, int | None]) -> list[tuple[int | None, list[int]]]:
    """Each group's window and layers. Those without a window come first."""
    kinds = {
        window: [layer for layer in windows if windows[layer] == window]
        for window in sorted(set(windows.values()), key=lambda window: window or 0)
    }

    def split(size: int) -> list[tuple[int | None, list[int]]]:
        counts = {window: -(-len(layers) // size) for window, layers in kinds.items()}
        return [(w, kinds[w][n::count]) for w, count in counts.items() for n in range(count)]

    def waste(size: int) -> tuple[bool, int, int]:
        """Unused room counts most in groups that keep every token."""
        groups = split(size)
        return len(groups) > _MOST_GROUPS, -len(kinds.get(None, ())) % size, len(groups) * size

    return split(min(range(max(1, len(windows)), 0, -1), key=waste))
