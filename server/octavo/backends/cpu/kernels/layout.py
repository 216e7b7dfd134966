"""The data that all ops share. Every width is padded to whole groups of 64."""

from octavo.simd.compiler import inline
from octavo.simd.structs import Address, Integers, Struct
from octavo.simd.vector import LANES

# Number formats of the matrix product.
INT8, INT16, BFLOAT16 = range(3)
# The rows that an op works on: all; all in their places, skipping those with no logits; or only
# those with logits, moved together.
ALL_ROWS, NEEDED_ROWS, LOGIT_ROWS = range(3)


def groups_in(size: int) -> int:
    return -(-size // LANES)


class Matrix(Struct):
    """Experts' matrices are one, with each expert's panels after the last's."""

    format: int
    groups: int  # of inputs
    panels: int  # of outputs
    weights: Address  # [panels, strips, groups, steps] lines, as in simd.tiles
    input_scales: Address  # float32 per input: norm weights and smoothing
    output_scales: Address  # float32 per output
    biases: Address = None  # float32 per output
    norm_weights: Address = None  # float32 per output, of a norm on each head or on all outputs
    constants: Address = None  # what else the op needs of the checkpoint: see `recipes`


class Step(Struct):
    """One forward pass's batch. A row is a token."""

    rows: int
    logit_count: int
    threads: int
    positions: Integers  # [rows]
    logit_rows: Integers  # [logit count]
    logits_before: Integers  # [rows + 1] how many of the earlier rows are among those
    block_ids: Integers  # [cache groups, table length]
    table_length: int
    table_starts: Integers  # [rows] where the row's sequence starts in a group's block ids
    chunks: int
    token_starts: Integers  # [chunks + 1]
    stop_starts: Integers = None  # this and the rest are the batch's `StatePlans`
    stop_positions: Integers = None
    state_ids: Integers = None
    recent_ids: Integers = None


@inline
def ceil_divide(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def row_count(step: Step, selection: int) -> int:
    return step.logit_count if selection == LOGIT_ROWS else step.rows


@inline
def is_skipped(step: Step, selection: int, first: int, count: int) -> bool:
    return selection == NEEDED_ROWS and bool(
        step.logits_before[first + count] == step.logits_before[first]
    )
