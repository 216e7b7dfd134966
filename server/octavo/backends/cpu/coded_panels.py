"""Between codes of [outputs, inputs] and the panels of `simd.coded_tiles`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octavo.backends.cpu.kernels.layout import NARROW, Coding, Matrix
from octavo.backends.cpu.panels import rotated
from octavo.models.formats.tensors import Array
from octavo.simd.coded_tiles import OFFSET_UNIT, STEPS, TABLE_BITS, SpanProduct, planes
from octavo.simd.memory import allocate
from octavo.simd.tiles import STRIPS
from octavo.simd.vector import LANES

_COLUMNS = LANES // STRIPS
_BYTES = np.arange(256)
BYTE_SCALES = ((16 + _BYTES % 16 << _BYTES // 16 % 8) * (1 - _BYTES // 128 * 2)).astype(np.float32)


class Panel(NamedTuple):
    coding: Coding  # which starts at zero
    data: Array  # uint8
    units: Array  # float32 [64]: what a scale of one stands for in each output


def pack(codes: Array, levels: Array, scales: Array, units: Array) -> list[Panel]:
    """Whole panels of uint8 codes [outputs, inputs].

    `scales` is [outputs, spans, 1], as indices into BYTE_SCALES or as int16; or int16 [outputs,
    spans, 2], with offsets.
    """
    bits, count = (len(levels) - 1).bit_length(), len(codes) // LANES
    groups = codes.shape[1] // LANES
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(count * STRIPS, _COLUMNS, -1, STEPS)
    steps = np.ascontiguousarray(words.transpose(3, 0, 2, 1))
    lines = np.zeros((2 * bits, *steps.shape[1:]), np.uint32)
    for step, line, place, low, mask in _fields(bits):
        lines[line] |= (steps[step] >> low & mask) << place
    trailers = np.ascontiguousarray(scales.reshape(count, LANES, -1).swapaxes(1, 2))
    strips = np.ascontiguousarray(lines.transpose(1, 2, 0, 3))
    data = np.hstack([x.reshape(count, -1).view(np.uint8) for x in (strips, trailers)])

    table = np.resize(levels.astype(np.int16) + 128, 16).astype(np.uint8).view(np.int64)
    scale_span = codes.shape[1] // scales.shape[1]
    widest = 32 if np.abs(levels.astype(int)).max() <= SpanProduct.level_limit else 16
    coding = Coding(
        start=0,
        bits=bits,
        low_levels=int(table[0]),
        high_levels=int(table[1]),
        span=LANES if scales.dtype == np.uint8 else min(scale_span, widest),
        scale_span=scale_span,
        has_offsets=scales.shape[2] == 2,
        scale_bytes=trailers[0].nbytes // groups,
    )
    return [Panel(coding, *own) for own in zip(data, units.reshape(count, LANES), strict=True)]


def assemble(like: Matrix, number_format: int, panels: Iterable[Panel]) -> Matrix:
    """`like`, with those weights."""
    codings, pieces, units = zip(*panels, strict=True)
    table = np.array([tuple(coding.fields().values()) for coding in codings], Coding.dtype)
    ends = np.cumsum([len(piece) for piece in pieces])
    table["start"][1:] = ends[:-1]
    return replace(
        like,
        format=number_format,
        weights=np.concatenate(pieces, out=allocate((ends[-1],), np.uint8)),
        output_scales=like.output_scales * np.concatenate(units),
        codings=table.view(np.uint8),
    )


def read_rows(matrix: Matrix, outputs: Array) -> Array:
    """float32 [outputs, inputs]: what the product multiplies by. They must be coded alike."""
    panels, columns = np.divmod(outputs, LANES)
    codings, groups = matrix.codings.view(Coding.dtype)[panels], matrix.groups
    coding, starts = Coding(*codings[0].item()), codings["start"][:, None]
    strip_words = groups * 2 * coding.bits * _COLUMNS
    firsts = starts // 4 + (columns // _COLUMNS * strip_words + columns % _COLUMNS)[:, None]
    lines = matrix.weights.view(np.uint32)[firsts + np.arange(0, strip_words, _COLUMNS)]
    lines = lines.reshape(-1, 2 * coding.bits)
    _, line, place, low, mask = np.array(_fields(coding.bits), np.uint32).T
    fields = (lines.take(line, 1) >> place & mask) << low
    codes = sum(np.split(fields, len(line) // STEPS, 1), np.uint32(0)).view(np.uint8)
    if coding.bits <= TABLE_BITS:
        table = np.array([coding.low_levels, coding.high_levels], np.int64).view(np.uint8)
        levels = (table - np.float32(128)).take(codes)
    else:
        levels = codes - np.float32(2 ** (coding.bits - 1))

    stored = matrix.weights.view(np.uint8 if matrix.format == NARROW else np.int16)
    firsts = (starts + 4 * STRIPS * strip_words) // stored.itemsize + columns[:, None]
    scales = stored[firsts + np.arange(0, groups * coding.scale_bytes // stored.itemsize, LANES)]
    levels = levels.reshape(len(outputs), -1, coding.scale_span)
    if matrix.format == NARROW:
        values = rotated(levels * BYTE_SCALES[scales][..., None])
    elif coding.has_offsets:
        values = levels * scales[:, ::2, None] + scales[:, 1::2, None] * np.float32(OFFSET_UNIT)
    else:
        values = levels * scales[..., None]
    units = matrix.output_scales.view(np.float32)[outputs, None]
    rows: Array = values.reshape(len(outputs), -1) * units * matrix.input_scales.view(np.float32)
    return rows


def _fields(bits: int) -> list[tuple[int, int, int, int, int]]:
    """For each plane and step: the step, its line, its place in a byte there and in a code, and a
    mask for a word of four."""
    fields, low = [], 0
    for size in planes(bits):
        for step in range(STEPS):
            place, line = divmod(step, 2 * size)
            fields.append((step, 2 * low + line, place * size, low, 0x01010101 * (2**size - 1)))
        low += size
    return fields
