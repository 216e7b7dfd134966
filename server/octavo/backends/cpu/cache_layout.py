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

PageShape = tuple[int, int, int, int]  # the first fields of `Pages`


class CacheLayout:
    def __init__(self, layers: Sequence[Layer], formats: Sequence[str]) -> None:
        """`formats` has one for each layer."""
        attention = {
            index: block.module
            for index, layer in enumerate(layers)
            for block in layer
            if isinstance(block.module, Attention)
        }
        shapes = {
            index: _page_shape(spec, formats[index])
            for index, spec in attention.items()
            if not spec.reuses_kv
        }
        sizes = {index: heads * size for index, (_, heads, _, size) in shapes.items()}
        grouped = _group({index: attention[index].window for index in shapes}, sizes)
        self.groups: tuple[CacheGroup, ...] = tuple(
            Window(window) if window else Full() for window, _ in grouped
        ) or (Full(),)
        self.block_bytes = 0
        self._places: dict[int, tuple[int, int, PageShape]] = {}
        for number, (_, members) in enumerate(grouped):
            offset = 0
            for index in members:
                self._places[index] = number, offset, shapes[index]
                offset += sizes[index]
            self.block_bytes = max(self.block_bytes, offset)
        sources = {spec.kv_name: n for n, spec in attention.items() if not spec.reuses_kv}
        for index, spec in attention.items():
            if spec.reuses_kv and spec.kv_name in sources:
                self._places[index] = self._places[sources[spec.kv_name]]
        self._first_cells: dict[int, tuple[int, int]] = {}
        self.recurrent = self._place_states(layers)
        self.token_bytes = len(self.groups) * self.block_bytes // BLOCK_TOKENS
        self._is_mixed = bool(self.recurrent) or (
            len(self.groups) > 1 and len({*shapes.values()}) > 1
        )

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


def _page_shape(spec: Attention, cache_format: str) -> PageShape:
    code, groups = CACHE_FORMATS[cache_format], groups_in(spec.head_size)
    return code, spec.kv_heads, groups, page_bytes(code, groups)


def _group(
    windows: dict[int, int | None], sizes: dict[int, int]
) -> list[tuple[int | None, list[int]]]:
    """Each group's window and layers, given each layer's bytes in a block. Those without a window
    come first."""
    kinds = {
        window: [layer for layer in windows if windows[layer] == window]
        for window in sorted(set(windows.values()), key=lambda window: window or 0)
    }
    largest = {window: max(sizes[layer] for layer in layers) for window, layers in kinds.items()}

    def split(block_bytes: int) -> list[tuple[int | None, list[int]]]:
        counts = {w: -(-len(kinds[w]) // (block_bytes // size)) for w, size in largest.items()}
        return [(w, kinds[w][n::count]) for w, count in counts.items() for n in range(count)]

    def waste(block_bytes: int) -> tuple[bool, int, int, int]:
        """Unused room counts most in groups that keep every token."""
        groups = [window for window, _ in split(block_bytes)]
        count = len(groups)
        return count > _MOST_GROUPS, groups.count(None) * block_bytes, count * block_bytes, count

    choices = {size * (n + 1) for w, size in largest.items() for n in range(len(kinds[w]))}
    return split(min((n for n in choices if n >= max(largest.values())), key=waste, default=0))
