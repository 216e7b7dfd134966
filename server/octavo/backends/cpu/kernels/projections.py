"""The norms and matrix products of a step, each fused with what follows it.

A task is some rows of one panel, one pair of panels or one head.
"""

from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.activations import gate, soft_cap
from octavo.backends.cpu.kernels.cache import KEYS, VALUES, is_scaled, product_format, write_head
from octavo.backends.cpu.kernels.layout import (
    BLOCK_TOKENS,
    DOWN,
    MATRICES_PER_LAYER,
    Decoder,
    Record,
    Scratch,
    Step,
)
from octavo.backends.cpu.kernels.operands import (
    ONE,
    OPERAND_BYTES,
    PANEL_BYTES,
    multiply,
    write_input,
    write_operand,
)
from octavo.simd.compiler import inline, kernel
from octavo.simd.memory import at, prefetch_all
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import (
    LOG2_E,
    VECTOR_BYTES,
    hadamard,
    load,
    splat,
    store,
    swap_neighbours,
    total,
)

_PREFETCH_GROUPS = 2


@kernel
def _inverse_rms(first: int, stride: int, groups: int, size: int, epsilon: float) -> Any:
    squares = splat(0)
    for group in range(groups):
        x = load(first + group * stride)
        squares += x * x
    return ONE / np.sqrt(total(squares) / np.float32(size) + epsilon)


@kernel
def _normalize_in_place(
    first: int, stride: int, groups: int, size: int, epsilon: float, gains: int
) -> None:
    scale = _inverse_rms(first, stride, groups, size, epsilon)
    for group in range(groups):
        target = first + group * stride
        store(target, load(target) * scale * load(gains + group * VECTOR_BYTES))


@kernel
def normalize(
    decoder: Decoder, step: Step, number: int, operands: int, source: int, row: int, rows: int
) -> None:
    """Add the last branch to residual row `source`, and norm that into matrix `number`'s input."""
    shape, matrix = decoder.shape[0], decoder.matrices[number]
    groups, size, epsilon = matrix.groups, shape.hidden_size, shape.norm_epsilon
    residual, branch = at(step.residual, source), at(step.branch, source)
    if number > 0:
        gains = decoder.matrices[number - 1].output_gains
        if gains:
            _normalize_in_place(branch, VECTOR_BYTES, groups, size, epsilon, gains)
        for offset in range(0, groups * VECTOR_BYTES, VECTOR_BYTES):
            store(residual + offset, load(residual + offset) + load(branch + offset))
    scale = _inverse_rms(residual, VECTOR_BYTES, groups, size, epsilon)
    for group in range(groups):
        write_input(
            matrix, operands, group, row, rows, load(residual + group * VECTOR_BYTES) * scale
        )


@kernel
def project(
    matrix: Record, operands: int, rows: int, first: int, count: int, panel: int, sums: int
) -> None:
    """sums[count, 64] = one panel of the matrix's output, for rows `first` on of `rows`."""
    size, piece = OPERAND_BYTES[matrix.format], PANEL_BYTES[matrix.format] // STRIPS
    strip = matrix.groups * piece
    start, column = matrix.weights + panel * STRIPS * strip, panel * VECTOR_BYTES
    prefetch_all(matrix.scales + column, VECTOR_BYTES)
    for row in range(count):
        store(sums + row * VECTOR_BYTES, splat(0))
    for group in range(matrix.groups):
        inputs, here = operands + (group * rows + first) * size, start + group * piece
        later = here + _PREFETCH_GROUPS * piece
        if later >= start + strip:  # on to the next panel
            later += (STRIPS - 1) * strip
        multiply(matrix.format, sums, inputs, count, (here, strip), (later, strip), piece)
    for row in range(count):
        x = load(sums + row * VECTOR_BYTES) * load(matrix.scales + column)
        store(sums + row * VECTOR_BYTES, x + load(matrix.biases + column) if matrix.biases else x)


@kernel
def finish_head(
    decoder: Decoder, step: Step, scratch: Scratch, index: int, head: int, first: int, count: int
) -> None:
    """Send a projected head on: queries to attention, keys and values to the cache.

    Heads come in the order queries, keys, values. RoPE's pairs were packed as neighbours.
    """
    shape, layer = decoder.shape[0], decoder.layers[index]
    groups, per_kv, stride = shape.head_groups, shape.queries_per_kv, scratch.sums.strides[0]
    kv_head = head - shape.kv_heads * per_kv
    side = VALUES if kv_head >= shape.kv_heads else KEYS
    gains = decoder.matrices[index * MATRICES_PER_LAYER].output_gains
    number_format = product_format(layer)
    for n in range(count):
        row, vectors = first + n, at(scratch.sums, 0, n)
        if side == KEYS:
            if gains:
                head_gains = gains + head * groups * VECTOR_BYTES
                size, epsilon = shape.head_size, shape.norm_epsilon
                _normalize_in_place(vectors, stride, groups, size, epsilon, head_gains)
            for group in range(groups):
                x = load(vectors + group * stride)
                cosines = load(at(step.rotations, row, layer.rope, 0, group))
                sines = load(at(step.rotations, row, layer.rope, 1, group))
                store(vectors + group * stride, x * cosines + swap_neighbours(x) * sines)
        if kv_head < 0:
            for group in range(groups):
                x = load(vectors + group * stride) * (shape.score_scale * LOG2_E)
                plane = (head // per_kv * groups + group) * len(step.positions)
                query = ((plane + row) * per_kv + head % per_kv) * OPERAND_BYTES[number_format]
                x = hadamard(x) if is_scaled(layer) else x
                write_operand(number_format, at(step.queries, query), x)
        else:
            position = step.positions[row]
            block = step.block_ids[step.table_starts[row] + position // BLOCK_TOKENS]
            page = at(decoder.cache, block, layer.cache_offset)
            page += kv_head % shape.kv_heads * layer.page_bytes
            token, codes = position % BLOCK_TOKENS, at(scratch.codes, 0)
            write_head(layer, page, side, token, vectors, stride, groups, codes)


@inline
def finish_gate(
    decoder: Decoder, step: Step, scratch: Scratch, number: int, pair: int, first: int, count: int
) -> None:
    """Panels of the gate and up matrices alternate; a pair makes one group of the next input."""
    down, operands = decoder.matrices[number + 1], at(step.operands, DOWN)
    for n in range(count):
        x = gate(load(at(scratch.sums, 0, n)), decoder.shape[0].gelu) * load(at(scratch.sums, 1, n))
        write_input(down, operands, pair, first + n, len(step.positions), x)


@kernel
def copy_panel(target: int, stride: int, sums: int, count: int, cap: float) -> None:
    for n in range(count):
        x = load(sums + n * VECTOR_BYTES)
        store(target + n * stride, soft_cap(x, cap) if cap else x)
