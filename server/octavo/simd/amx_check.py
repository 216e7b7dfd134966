"""AMX is used only where it gives the same bits as VNNI, and sooner."""

import time

import numpy as np

from octavo.simd.amx import TILE_ROWS, claim_tiles, release_tiles
from octavo.simd.checks import Mismatch
from octavo.simd.compiler import entry
from octavo.simd.linker import Kernels
from octavo.simd.memory import LINE_BYTES, allocate
from octavo.simd.target import TARGET
from octavo.simd.tiles import MOST_ROWS_WITHOUT_AMX, STRIPS, Int8Product, multiply_int8
from octavo.simd.vector import LANES, VECTOR_BYTES

_ROWS, _GROUPS, _ROUNDS = 48, 64, 30
_OPERAND_BYTES, _PIECE_BYTES = Int8Product.operand_bytes, Int8Product.steps * LINE_BYTES


@entry
def multiply_in_bands(sums: int, operands: int, panel: int, band_rows: int) -> None:
    claim_tiles()
    for group in range(_GROUPS):
        here = panel + group * _PIECE_BYTES, _GROUPS * _PIECE_BYTES
        for first in range(0, _ROWS, band_rows):
            inputs = operands + (group * _ROWS + first) * _OPERAND_BYTES
            rows = min(band_rows, _ROWS - first)
            multiply_int8(sums + first * VECTOR_BYTES, inputs, rows, here, here, _PIECE_BYTES)
    release_tiles()


def check_amx(kernels: Kernels) -> None:
    random, multiply = np.random.default_rng(0), kernels.bind(multiply_in_bands)
    panel = allocate((STRIPS, _GROUPS, _PIECE_BYTES), np.uint8)
    operands = allocate((_GROUPS * _ROWS + TILE_ROWS, _OPERAND_BYTES), np.uint8)  # one tile spare
    for values in panel, operands:
        values[:] = random.integers(256, size=values.shape)
    operands.view(np.float32)[:, Int8Product.scale_offset // 4] = random.random(len(operands))

    def run(band_rows: int) -> tuple[bytes, float]:
        sums, started = allocate((_ROWS, LANES), np.float32), time.perf_counter()
        multiply(sums.ctypes.data, operands.ctypes.data, panel.ctypes.data, band_rows)
        return sums.tobytes(), time.perf_counter() - started

    vnni_rows = TARGET.tile[0]  # as many as fit in registers, which is too few for AMX
    expected, _ = run(vnni_rows)
    for band_rows in _ROWS, 37, MOST_ROWS_WITHOUT_AMX + 1:
        if run(band_rows)[0] != expected:
            raise Mismatch(f"{band_rows} rows have other bits than with VNNI")
    amx, vnni = np.min([[run(_ROWS)[1], run(vnni_rows)[1]] for _ in range(_ROUNDS)], 0)
    if amx >= vnni:
        raise Mismatch(f"they take {amx / vnni:.1f} times as long as VNNI")
