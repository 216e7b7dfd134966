"""The narrow formats and the int8 product, against ml_dtypes and exact integer arithmetic."""

import tracemalloc

import ml_dtypes
import numba
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from octavo.backends.cpu.kernels import layout, operands
from octavo.backends.cpu.orders import gather
from octavo.backends.cpu.panels import HADAMARD, allocate_panels, fill_panels
from octavo.backends.cpu.quantize import quantize_rows
from octavo.simd import minifloats, page_tiles, tiles
from octavo.simd.vector import exp2, load, store

FORMATS = {
    "e4m3": (minifloats.E4M3, minifloats.store_e4m3, ml_dtypes.float8_e4m3fn),
    "e5m2": (minifloats.E5M2, minifloats.store_e5m2, ml_dtypes.float8_e5m2),
    "bf16": (minifloats.BFLOAT16, minifloats.store_bfloat16, ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("name", FORMATS)
def test_rounding_is_to_nearest_and_saturates(name):
    form, store_codes, dtype = FORMATS[name]

    @numba.njit
    def encode(values, codes):
        for row in range(len(values)):
            store_codes(codes[row].ctypes.data, load(values[row].ctypes.data))

    halves = np.arange(2**16, dtype=np.uint32) << 16  # every bfloat16, and so every FP8 tie
    values = np.concatenate([halves, halves + 0x8000, halves + 1]).view(np.float32).reshape(-1, 64)
    codes = np.zeros(values.shape, f"u{form.bits // 8}")
    encode(values, codes)
    got, size = codes.view(dtype).astype(np.float32), np.abs(values)
    assert np.isfinite(got).all()
    normal, small = size >= form.smallest, size < form.smallest
    expected = values[normal].clip(-form.largest, form.largest).astype(dtype).astype(np.float32)
    assert np.array_equal(got[normal], expected)
    assert np.abs(got[small] - values[small]).max() <= form.smallest / 2


def test_widening_e4m3_is_exact():
    values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    stored = (np.abs(values) >= minifloats.E4M3.smallest) | (np.arange(256) == 0)

    @numba.njit
    def widen(codes, wide):
        for line in range(4):
            minifloats.widen_e4m3(wide[line].ctypes.data, codes.ctypes.data + 64 * line)

    widen(np.arange(256, dtype=np.uint8), wide := np.zeros((4, 2, 32), np.int16))
    got = wide.transpose(0, 2, 1).ravel() * minifloats.E4M3_STEP
    assert np.array_equal(got[stored], values[stored])


def test_exp2():
    @numba.njit
    def apply(values):
        for row in range(len(values)):
            store(values[row].ctypes.data, exp2(load(values[row].ctypes.data)))

    inputs = np.linspace(-60, 120, 6400, dtype=np.float32).reshape(-1, 64)
    apply(outputs := inputs.copy())
    np.testing.assert_allclose(outputs, np.exp2(inputs.astype(float)), rtol=4e-6)
    apply(masked := np.full((1, 64), -np.inf, np.float32))
    assert not masked.any()


@numba.njit
def multiply_one_row(matrices, row, operand, panel, sums):
    operands.write_input(matrices[0], operand.ctypes.data, 0, 0, 1, load(row.ctypes.data))
    place = np.int64(panel.ctypes.data), panel.nbytes // 4
    tiles.multiply_int8(sums.ctypes.data, operand.ctypes.data, 1, place, place, 0)


@given(arrays(np.float32, 64, elements=st.sampled_from([0, 1, -1]) | st.floats(-1, 1, width=32)))
def test_sixteen_bit_sums_never_overflow(rotated):
    """The worst case: after rotation, weights that point along the input or straight against it."""
    row = rotated @ HADAMARD
    directions = np.stack([rotated, -rotated, np.sign(rotated), np.ones(64, np.float32)] * 16)
    codes, _ = quantize_rows(directions @ HADAMARD)
    scales, matrices = np.ones(64, np.float32), np.zeros(1, layout.Matrix.dtype)
    matrices["input_scales"] = scales.ctypes.data
    fill_panels(panel := allocate_panels(64, 64, np.uint8), 0, codes)
    operand, sums = np.zeros(72, np.uint8), np.zeros(64, np.float32)
    multiply_one_row(matrices, row, operand, panel, sums)
    exact = (codes.astype(np.int64) - 128) @ operand[:64].view(np.int8)
    assert np.array_equal(sums, exact.astype(np.float32) * operand[64:68].view(np.float32))


@numba.njit
def multiply_by_pages(row, operand, panel, sums):
    operands.write_operand(layout.PAGE_INT8, operand.ctypes.data, load(row.ctypes.data))
    place = np.int64(panel.ctypes.data), panel.nbytes // 4
    page_tiles.multiply_pages(sums.ctypes.data, operand.ctypes.data, 1, place, place, 0)


@given(arrays(np.float32, 64, elements=st.sampled_from([0, 1, -1]) | st.floats(-1, 1, width=32)))
@example(np.ones(64, np.float32))
@example(np.repeat([1, 0], [2, 62]).astype(np.float32))
def test_attention_is_exact_on_any_cached_bytes(row):
    """Even stale ones. The worst are at the end of their range that matches each input's sign."""
    codes = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    codes[:4] = 255 * np.stack([row > 0, row < 0, np.ones(64), np.zeros(64)])
    fill_panels(panel := allocate_panels(64, 64, np.uint8), 0, codes)
    operand, sums = np.zeros(operands.LARGEST_OPERAND_BYTES, np.uint8), np.zeros(64, np.float32)
    multiply_by_pages(row, operand, panel, sums)
    inputs, scale = operand[:64].view(np.int8), operand[64:68].view(np.float32)
    assert np.abs(inputs * scale - row).max() <= np.abs(row).max() / 62 + 1e-30
    exact = (codes.astype(np.int64) - 128) @ inputs
    assert np.array_equal(sums, exact.astype(np.float32) * scale)


def test_a_slice_of_a_transposed_matrix_is_gathered_without_copying_the_rest():
    """gpt-oss and AWQ store such matrices, and a copy for each slice is quadratic."""
    stored = np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)
    tracemalloc.start()
    try:
        picked = gather(stored.T, np.array([5, -1, 2]))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(picked, [stored[:, 5], np.zeros(1024), stored[:, 2]])
    assert peak < stored.nbytes / 10
