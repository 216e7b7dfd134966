"""Weights as codes: int4, int5 and int6, and those that quantized files bring."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from octavo.backends.choice import choose_backend
from octavo.backends.cpu.backend import CpuBackend
from octavo.backends.cpu.coded_checks import check_imported, check_narrow, empty_matrix
from octavo.backends.cpu.coded_panels import assemble, pack, read_rows
from octavo.backends.cpu.imported import imported_panels
from octavo.backends.cpu.kernels.layout import IMPORTED, INT8, NARROW, Coding
from octavo.backends.cpu.layer_runner import LayerRunner
from octavo.backends.cpu.narrow import LEVELS, Narrowing
from octavo.backends.cpu.orders import gather, padded, runs
from octavo.backends.cpu.panels import fill_panels, rotated
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.quantize import input_energy
from octavo.backends.cpu.recipes import Recipe
from octavo.diagnostics.errors import OctavoError
from octavo.models.formats.quantized import Quantized, even_levels
from octavo.models.spec import Block, Linear, LmHead
from octavo.simd.coded_tiles import WIDTHS, NarrowProduct
from octavo.simd.kernel_cache import load_kernels
from support import gguf_files, models
from support.executors import error_bound, logits_of
from support.models import TOKENS, expected_logits, relative_error

CPU = {"backend": "cpu", "kv_cache_dtype": "int8"}
# With its activations, a product is off by 1.55% in int8, and by 2.6%, 4.7% and 8.4% in these.
TIMES_INT8 = {"int6": 1.7, "int5": 3.0, "int4": 5.4}
USUAL_FAMILIES = "granitemoe", "qwen3_5", "gemma4"


def bound(weights):
    return TIMES_INT8[weights] * error_bound("int8", "bf16")


def widths(matrix):
    return matrix.codings.view(Coding.dtype)["bits"].tolist()


@pytest.fixture(scope="module")
def kernels(cache_dir):
    return load_kernels(cache_dir, [check_narrow, check_imported])


@pytest.fixture(scope="module")
def multiply(kernels):
    workspace, head = Workspace(kernels, 1, 8), Block(None, LmHead(Linear((("a", 64),), 64)))

    def run(matrix, rows):
        runner = LayerRunner(workspace, 64, [[0] * len(rows)])
        return runner.run((head,), {"lm_head": matrix}, "bf16", rows).copy()

    return run


def random_codes(bits, outputs, inputs, group, seed=0):
    random = np.random.default_rng(seed)
    scales, offsets = random.standard_normal((2, outputs, inputs // group), np.float32)
    codes = random.integers(0, 2**bits, (outputs, inputs), np.uint8)
    return Quantized(codes, even_levels(bits), scales, offsets)


def imported(parts, outputs=None, inputs=None):
    count, width = sum(part.shape[0] for part in parts), parts[0].shape[1]
    outputs, inputs = (
        padded(size) if order is None else order
        for size, order in ((count, outputs), (width, inputs))
    )
    panels = imported_panels(Recipe((), outputs, inputs), parts)
    return panels and assemble(empty_matrix(len(outputs), len(inputs)), IMPORTED, panels)


@given(arrays(np.float32, 64, elements=st.sampled_from([0, 1, -1]) | st.floats(-1, 1, width=32)))
def test_sixteen_bit_sums_of_codes_never_overflow(multiply, row):
    """The worst case: the largest levels, along the input or straight against it."""
    along, ones = np.stack([row > 0, row < 0, row < 2, row > 2] * 16), np.ones((64, 1), np.float32)
    cases = [
        (imported([Quantized(along.astype(np.uint8) * np.uint8(len(x) - 1), x, ones)]), row)
        for x in (even_levels(8), even_levels(6), np.array([-64, 0, 0, 64], np.int8))
    ]
    extremes = np.repeat([-NarrowProduct.level_limit, NarrowProduct.level_limit], 8)
    panels = pack(along * np.uint8(15), extremes, np.full((64, 1, 1), 127, np.uint8), ones)
    cases.append((assemble(empty_matrix(64, 64), NARROW, panels), rotated(row)))
    for matrix, inputs in cases:
        weights = read_rows(matrix, np.arange(64))
        rounding = 0.03 * np.linalg.norm(weights, axis=1) * np.linalg.norm(row) + 1e-20
        for count in 1, 5:
            got = multiply(matrix, np.tile(inputs, (count, 1)))
            assert (np.abs(got - weights @ inputs) <= rounding).all()


def test_our_levels_keep_to_the_limit():
    assert max(np.abs(levels).max() for levels in LEVELS.values()) <= NarrowProduct.level_limit


@pytest.mark.parametrize("lane", [0, 37, 63])
def test_a_nan_reaches_the_outputs_of_imported_codes(multiply, lane):
    row = np.where(np.arange(64) == lane, np.nan, 1).astype(np.float32)[None]
    matrix = imported([replace(random_codes(4, 64, 64, 32), offsets=None)])
    assert np.isnan(multiply(matrix, row)).all()


@pytest.mark.parametrize("bits", WIDTHS)
def test_imported_codes_keep_their_values_through_reordering_and_padding(bits):
    """Two parts of different types; inputs as three heads of 80, whose groups they cut across."""
    parts = [random_codes(bits, 70, 240, 48), random_codes(4, 64, 240, 240, seed=1)]
    outputs = np.concatenate([padded(70)[::-1], np.arange(70, 134)])
    inputs = runs(padded(80), [0, 80, 160])
    matrix = imported(parts, outputs, inputs)
    assert widths(matrix) == [bits, bits, 4]
    got = np.concatenate([read_rows(matrix, own) for own in np.arange(192).reshape(3, 64)])
    expected = gather(gather(np.concatenate([x.decode() for x in parts]), outputs), inputs, 1)
    assert np.abs(got * (inputs >= 0) - expected).max() < 2e-4 * np.abs(expected).max()


def test_codes_that_panels_cannot_hold_are_left_to_be_widened():
    plain = random_codes(4, 64, 128, 32)
    assert imported([plain])
    assert not imported([replace(plain, input_order=np.arange(128)[::-1])])
    assert not imported([random_codes(4, 64, 128, 8)])
    assert not imported([plain[:32], plain[32:]])
    assert not imported([plain, plain.decode()])


def test_feedback_lowers_the_error_on_new_inputs_that_move_together(kernels):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((600, 8)) @ random.standard_normal((8, 512))
    seen, new = np.split((inputs + random.standard_normal((600, 512))).astype(np.float32), 2)
    bits = random.standard_normal((64, 512), np.float32).view(np.uint32) >> 16
    fill_panels((exact := empty_matrix(64, 512)).weights, 0, bits.astype(np.uint16))

    def error(samples):
        with ThreadPoolExecutor(1) as pool:
            narrowing = Narrowing.of(exact, input_energy(seen, [0]), samples, kernels, pool)
            matrix = narrowing.assemble(narrowing.panels(np.array([4])))
        errors = read_rows(matrix, np.arange(64)) - (bits << 16).view(np.float32)
        return np.square(new @ errors.T).mean()

    assert error(seen) < 0.4 * error(None)


def test_each_format_is_smaller_and_coarser_than_the_last(tiny, backend_for):
    expected, errors = expected_logits(tiny(), TOKENS), []
    for weights, most_bits in ("int6", 6.125), ("int5", 5.325), ("int4", 4.5):
        loaded = backend_for(tiny(), weights=weights, **CPU)
        errors.append(relative_error(logits_of(loaded.executor, TOKENS), expected))
        assert errors[-1] < bound(weights)
        bits = 8 * loaded.weight_bytes / backend_for(tiny(), weights="int8", **CPU).weight_bytes
        assert most_bits - 0.2 < bits <= most_bits
    assert errors == sorted(errors)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in USUAL_FAMILIES else pytest.mark.slow)
        for name in models.CPU_FAMILIES
    ],
)
def test_each_family_matches_transformers_in_int5(family, tiny, backend_for):
    got = logits_of(backend_for(tiny(family), weights="int5", **CPU).executor, TOKENS)
    assert relative_error(got, expected_logits(tiny(family), TOKENS)) < bound("int5")


def test_the_most_sensitive_matrix_gets_the_most_bits(tmp_path, backend_for):
    """One layer's output is the small difference of large, nearly equal terms. The embedding table
    is apart from the head, and is padded."""
    model = models.build("llama", num_hidden_layers=4, hidden_size=96, tie_word_embeddings=False)
    mlp = model.model.layers[2].mlp
    for matrix in mlp.gate_proj, mlp.up_proj:
        matrix.weight[100:] = matrix.weight[:100]
    mlp.down_proj.weight[:, :100] *= 16
    mlp.down_proj.weight[:, 100:] = -mlp.down_proj.weight[:, :100]
    weights = backend_for(models.save(model, tmp_path), weights="int4", **CPU).executor._weights
    assert [set(widths(stage["down"])) for stage in weights.stages[2:4]] == [{6}, {4}]
    rows = weights.embed(np.arange(models.VOCAB)).reshape(models.VOCAB, -1)
    assert 0.01 < relative_error(rows[:, :96], model.model.embed_tokens.weight.numpy()) < 0.12
    assert not rows[:, 96:].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damaged_weights_are_not_rounded_into_sound_ones(tmp_path, backend_for):
    model = models.build("llama")
    model.model.layers[1].mlp.up_proj.weight[3, 5] = np.nan
    with pytest.raises(OctavoError, match="computes NaN"):
        backend_for(models.save(model, tmp_path), weights="int4", **CPU)


@pytest.mark.parametrize("source", ["int5", Type.Q5_1], ids=["int5", "Q5_1"])
def test_bits_do_not_depend_on_rows_or_threads(source, tiny, tmp_path, backend_for):
    model, weights = tiny("granitemoe"), "int5"
    if source != "int5":
        model, weights = gguf_files.write(tmp_path / "a.gguf", source), "auto"
    first, *others = (
        logits_of(backend_for(model, weights=weights, threads=n, **CPU).executor, TOKENS, chunk)
        for n, chunk in ((1, 150), (3, 1), (2, 7))
    )
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("kind", "bits"),
    [
        (Type.Q4_1, 5),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ((Type.MXFP4, 4.5), (Type.Q8_0, 8.5))
        ),
    ],
)
def test_a_quantized_file_is_served_as_narrow_as_it_is(kind, bits, tmp_path, backend_for):
    loaded = backend_for(file := gguf_files.write(tmp_path / "a.gguf", kind), **CPU)
    twin = models.save(gguf_files.decoded_model(kind)[0], tmp_path / "twin")
    error = relative_error(logits_of(loaded.executor, TOKENS), expected_logits(twin, TOKENS))
    assert error < error_bound("int8", "bf16")
    wide = backend_for(file, weights="int8", **CPU)
    assert 8 * loaded.weight_bytes / wide.weight_bytes == bits
    weights = loaded.executor._weights
    assert (
        weights._embeddings.weights.ctypes.data == weights.stages[-1]["lm_head"].weights.ctypes.data
    )


def test_a_files_float_matrices_become_int8_and_the_log_says_so(tmp_path, backend_for, caplog):
    floats = gguf_files.decoded_model(Type.Q4_0)[0].model.layers[1].mlp.down_proj.weight.numpy()
    file = gguf_files.write(
        tmp_path / "a.gguf", tensors={"blk.1.ffn_down.weight": (floats, Type.F32)}
    )
    caplog.set_level("INFO", "octavo")
    stages = backend_for(file, **CPU).executor._weights.stages
    assert [stage["down"].format for stage in stages[:2]] == [IMPORTED, INT8]
    assert "1 are converted to int8" in caplog.text


def test_a_model_that_does_not_fit_is_told_which_format_would(backend_for):
    def plan(weights, memory_bytes):
        settings = usual.settings.model_copy(update={"weights": weights})
        return CpuBackend(settings, usual.model, replace(usual.host, memory_bytes=memory_bytes))

    usual = backend_for(models.SMOL, load=False)
    for weights in "int6", "int5", "int4":
        least = plan(weights, usual.host.memory_bytes).memory_needs.total_bytes
        with pytest.raises(OctavoError, match=f"Too little memory.* fit with --weights {weights} "):
            plan("auto", least)
    with pytest.raises(OctavoError, match=r"to work in\.$"):
        plan("auto", least - 1)
    tight = usual.settings.model_copy(update={"memory_budget": least})
    assert choose_backend(tight, may_read_from_disk=True).plan.weights == "int8"  # for `quality`
