"""Multiplying a step's rows by a matrix, a panel at a time. Ops fuse this with what follows it."""

from octavo.backends.cpu.kernels.layout import (
    NARROW,
    NEEDED_ROWS,
    Matrix,
    Step,
    ceil_divide,
    even_parts,
    is_skipped,
    row_count,
)
from octavo.backends.cpu.kernels.operands import OPERAND_BYTES, PANEL_BYTES, panel_start
from octavo.backends.cpu.kernels.products import multiply
from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.linker import call_entry
from octavo.simd.memory import prefetch_all
from octavo.simd.structs import Address, Struct
from octavo.simd.tiles import STRIPS, WHOLE_TILES
from octavo.simd.vector import VECTOR_BYTES, load, splat, store

BAND_ROWS = 48  # multiplied at a time: their sums stay in the first-level cache
BAND_BYTES = BAND_ROWS * VECTOR_BYTES
_PREFETCH_GROUPS = 2


class Projection(Struct):
    """A task is a band of rows by a unit of `width` panels, such as a head."""

    matrix: Matrix
    product: int  # for `multiply`
    operands: Address  # [groups, rows], which an earlier op writes with `write_input`
    selection: int  # of rows
    width: int
    sums: Address  # float32 [threads, width, BAND_ROWS, 64]


@inline
def even_band_rows(rows: int, least_bands: int) -> int:
    bands = max(ceil_divide(rows, BAND_ROWS), least_bands)
    return WHOLE_TILES * max(1, ceil_divide(rows, WHOLE_TILES * bands))


@inline
def _band_rows(projection: Projection, step: Step) -> int:
    # If a narrow matrix has too few units for the threads, its rows are shared out too.
    units = projection.matrix.panels // projection.width
    return even_band_rows(row_count(step, projection.selection), even_parts(step, units))


@entry
def count_tasks(projection: Projection, step: Step) -> int:
    bands = ceil_divide(row_count(step, projection.selection), _band_rows(projection, step))
    return projection.matrix.panels // projection.width * bands


@inline
def sums_of(projection: Projection, thread: int) -> int:
    address: int = projection.sums + thread * projection.width * BAND_BYTES
    return address


@inline
def project_task(projection: Projection, step: Step, sums: int, task: int) -> tuple[int, int, int]:
    """Fills `sums`. Returns the task's unit, its first row and how many it has."""
    rows, band_rows = row_count(step, projection.selection), _band_rows(projection, step)
    unit, band = divmod(task, ceil_divide(rows, band_rows))
    first = band * band_rows
    count = min(band_rows, rows - first)
    if is_skipped(step, projection.selection, first, count):
        return unit, first, 0
    if projection.selection == NEEDED_ROWS:  # from the first of those to the last
        last = step.logit_rows[step.logits_before[first + count] - 1]
        first = step.logit_rows[step.logits_before[first]]
        count = last + 1 - first
    for n in range(projection.width):
        panel, target = unit * projection.width + n, sums + n * BAND_BYTES
        project(projection, projection.operands, rows, first, count, panel, panel + 1, target)
    return unit, first, count


@kernel
def project(
    projection: Projection,
    operands: int,
    rows: int,
    first: int,
    count: int,
    panel: int,
    next_panel: int,
    sums: int,
) -> None:
    """sums[count, 64] = one panel of the output, for rows `first` on of operands[groups, rows]."""
    matrix = projection.matrix
    size, column = OPERAND_BYTES[matrix.format], panel * VECTOR_BYTES
    prefetch_all(matrix.output_scales + column, VECTOR_BYTES)
    for row in range(count):
        store(sums + row * VECTOR_BYTES, splat(0))
    operands += first * size
    if matrix.format >= NARROW:
        call_entry(projection.product, matrix, sums, operands, rows, count, panel, next_panel)
    else:
        start, piece = panel_start(matrix, panel), PANEL_BYTES[matrix.format] // STRIPS
        strip = matrix.groups * piece
        for group in range(matrix.groups):
            inputs, here = operands + group * rows * size, start + group * piece
            later = here + _PREFETCH_GROUPS * piece
            if later >= start + strip:
                later += ((next_panel - panel) * STRIPS - 1) * strip
            multiply(projection.product, sums, inputs, count, (here, strip), (later, strip), piece)
    scales, biases = load(matrix.output_scales + column), matrix.biases
    for row in range(count):
        x = load(sums + row * VECTOR_BYTES) * scales
        store(sums + row * VECTOR_BYTES, x + load(biases + column) if biases else x)
