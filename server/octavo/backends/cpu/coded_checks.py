"""The checks on the kernels for weights that are codes: see `kernel_checks`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from octavo.backends.cpu.coded_panels import assemble, read_rows
from octavo.backends.cpu.imported import imported_panels
from octavo.backends.cpu.kernels.layout import BFLOAT16, IMPORTED, Matrix
from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.narrow import LEVELS, Narrowing
from octavo.backends.cpu.panels import allocate_panels, fill_panels
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.recipes import recipes
from octavo.models.formats.quantized import Quantized, even_levels
from octavo.models.formats.tensors import Array
from octavo.models.spec import Block, Linear, LmHead
from octavo.simd.checks import expect_close
from octavo.simd.coded_tiles import WIDTHS
from octavo.simd.linker import Kernels
from octavo.simd.vector import LANES

_INPUTS = 6 * LANES
_ROWS = 1, 2, 3, 4, 5, 6, 17  # every part of a tile
# On a row's relative error: about 1.5 times the worst that rounding gives.
_PRODUCT_ERROR = 0.03
_ROUNDING_ERROR = {4: 0.15, 5: 0.085, 6: 0.045}


def check_narrow(kernels: Kernels) -> None:
    random, widths = np.random.default_rng(0), np.array([*LEVELS, *LEVELS])
    weights = random.standard_normal((len(widths) * LANES, _INPUTS), np.float32)
    exact = empty_matrix(*weights.shape)
    fill_panels(exact.weights, 0, (weights.view(np.uint32) >> 16).astype(np.uint16))
    samples = random.standard_normal((100, _INPUTS), np.float32)
    with ThreadPoolExecutor(1) as pool:
        narrowing = Narrowing.of(exact, np.full(_INPUTS, 1 / _INPUTS), samples, kernels, pool)
        matrix = narrowing.assemble(narrowing.panels(widths))
    rounded = []
    for bits, outputs in zip(widths, np.arange(len(weights)).reshape(-1, LANES), strict=True):
        rounded.append(own := read_rows(matrix, outputs))
        expect_close(f"rounding to {bits} bits", own, weights[outputs], _ROUNDING_ERROR[bits])
    _check_product("narrow weights", kernels, matrix, np.concatenate(rounded))


def check_imported(kernels: Kernels) -> None:
    random, parts = np.random.default_rng(0), []
    tables = [*map(even_levels, WIDTHS), np.linspace(-127, 113, 16).astype(np.int8)]
    for levels, size, has_offsets in itertools.product(tables, (16, 32, 128), (False, True)):
        codes = random.integers(0, len(levels), (LANES, _INPUTS), np.uint8)
        scales, offsets = random.standard_normal((2, LANES, _INPUTS // size), np.float32)
        offsets /= 4  # or a few totals would make the outputs, and might cancel
        parts.append(Quantized(codes, levels, scales / levels[0], offsets if has_offsets else None))
    weights = np.concatenate([part.decode() for part in parts])
    panels = imported_panels(recipes(_head(len(weights)))["lm_head"], parts)
    assert panels
    matrix = assemble(empty_matrix(*weights.shape), IMPORTED, panels)
    _check_product("a quantized file's weights", kernels, matrix, weights)


def _head(outputs: int) -> tuple[Block]:
    return (Block(None, LmHead(Linear((("head", outputs),), _INPUTS))),)


def empty_matrix(outputs: int, inputs: int) -> Matrix:
    weights = allocate_panels(outputs, inputs, np.uint16)
    scales = np.ones(inputs, np.float32), np.ones(outputs, np.float32)
    return Matrix(BFLOAT16, inputs // LANES, len(weights), weights, *scales)


def _check_product(subject: str, kernels: Kernels, matrix: Matrix, weights: Array) -> None:
    workspace = Workspace(kernels, 1, max(_ROWS))
    for rows in _ROWS:
        inputs = np.random.default_rng(rows).standard_normal((rows, _INPUTS), np.float32)
        runner = LayerRunner(workspace, _INPUTS, [[0] * rows])
        got = runner.run(_head(len(weights)), {"lm_head": matrix}, "bf16", inputs)
        by_panel = got.reshape(-1, LANES), (inputs @ weights.T).reshape(-1, LANES)
        expect_close(f"the product of {rows} rows and {subject}", *by_panel, _PRODUCT_ERROR)
