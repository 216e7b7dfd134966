"""The data that all ops share. Every width is padded to whole groups of 64."""

from collections.abc import Sequence
from typing import Annotated, Any

from octavo.simd.compiler import inline
from octavo.simd.structs import Address, Integers, Struct, numba_type
from octavo.simd.vector import LANES

# Number formats of the matrix product. The last two are codes: our own, or a quantized file's.
INT8, PAGE_INT8, INT16, BFLOAT16, NARROW, IMPORTED = range(6)
# The rows that an op works on: all; all in their places, skipping those with no logits; or only
# those with logits, moved together.
ALL_ROWS, NEEDED_ROWS, LOGIT_ROWS = range(3)


def groups_in(size: int) -> int:
    return -(-size // LANES)


class Coding(Struct):
    """How one panel is stored as codes: see `simd.coded_tiles`. It is four strips of [groups,
    planes] lines, and then each group's scales, with offsets after each span's."""

    start: int  # in the matrix's weights
    bits: int
    low_levels: int  # the table's bytes, each plus 128
    high_levels: int
    span: int  # of inputs, multiplied at a time
    scale_span: int  # of inputs with one scale: a multiple of that
    has_offsets: bool
    scale_bytes: int  # for a group


Codings = Annotated[Any, numba_type(Sequence[Coding])]  # to Python, the bytes of an array of them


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
    codings: Codings = None  # for each panel, if the weights are codes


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
def count_row_tasks(step: Step, rows: int, most_rows: int) -> int:
    """For an op that works a row at a time: one for each thread, or more to keep them short."""
    return min(rows, max(step.threads, ceil_divide(rows, most_rows)))


@inline
def even_share(items: int, parts: int, part: int) -> tuple[int, int]:
    """Its first item, and its end."""
    return part * items // parts, (part + 1) * items // parts


@inline
def even_parts(step: Step, units: int) -> int:
    """The fewest to cut each unit of work into, so that threads idle for a fifth at most."""
    parts = 1
    while 5 * units * parts < 4 * step.threads * ceil_divide(units * parts, step.threads):
        parts += 1
    return parts


@inline
def row_count(step: Step, selection: int) -> int:
    return step.logit_count if selection == LOGIT_ROWS else step.rows


@inline
def is_skipped(step: Step, selection: int, first: int, count: int) -> bool:
    return selection == NEEDED_ROWS and bool(
        step.logits_before[first + count] == step.logits_before[first]
    )
