"""Where a recurrent layer keeps a sequence's state and its recent tokens, in the cache's blocks.

Each of the two is a row of vectors, cut into cells that never straddle blocks. A cell can be a
ring that holds one vector of each of the last 32 tokens.
"""

from typing import NamedTuple

import numpy as np

from octavo.backends.cpu.kernels.layout import Step
from octavo.backends.cpu.kernels.pages import BLOCK_TOKENS
from octavo.simd.compiler import inline
from octavo.simd.structs import Address, Struct
from octavo.simd.vector import VECTOR_BYTES

CELL = 2 * BLOCK_TOKENS  # vectors
CELL_BYTES = CELL * VECTOR_BYTES


class StateCells(NamedTuple):
    """How many a layer needs."""

    saved: int
    recent: int


class States(Struct):
    """One layer's part."""

    blocks: Address
    block_bytes: int
    state_blocks: int  # of all layers, as in `Recurrent`
    recent_blocks: int
    first_saved: int  # cell
    first_recent: int


class Run(NamedTuple):
    """A chunk, by positions in its sequence."""

    chunk: int
    start: int  # of the state that it reads, which is all zeros at zero
    past: int
    end: int
    row_offset: int  # from a position to its row
    source: int  # the stop that it reads; those up to `end_stop` are to be written
    end_stop: int


@inline
def run_of(step: Step, chunk: int) -> Run:
    first_row, source = step.token_starts[chunk], int(np.int64(step.stop_starts[chunk]))
    past, start = int(np.int64(step.positions[first_row])), step.stop_positions[source]
    end, end_stop = past + step.token_starts[chunk + 1] - first_row, step.stop_starts[chunk + 1]
    return Run(chunk, start, past, end, first_row - past, source, end_stop)


@inline
def saved_at(states: States, step: Step, stop: int, cell: int) -> int:
    index, place = divmod(states.first_saved + cell, states.block_bytes // CELL_BYTES)
    block = step.state_ids[stop * states.state_blocks + index]
    return int(states.blocks + block * states.block_bytes + place * CELL_BYTES)


@inline
def recent_at(states: States, step: Step, run: Run, cell: int) -> int:
    index, place = divmod(states.first_recent + cell, states.block_bytes // CELL_BYTES)
    block = step.recent_ids[run.chunk * states.recent_blocks + index]
    return int(states.blocks + block * states.block_bytes + place * CELL_BYTES)


@inline
def in_ring(ring: int, position: int) -> int:
    return ring + (position & (CELL - 1)) * VECTOR_BYTES
