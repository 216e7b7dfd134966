"""Gaudi's scales, FP8 checkpoints, and `octavo quality --backend hpu`."""

import json
import math

import pytest
import torch
from click.testing import CliRunner
from neural_compressor.torch.algorithms.fp8_quant._core.scale_methods import round_scales_function
from neural_compressor.torch.utils.auto_accelerator import INCAcceleratorType

from octavo.backends.hpu import scales, simulation
from octavo.cli import commands as cli
from octavo.cli.quality import measure
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.quality.texts import sample_text
from support import fp8_checkpoints, models

TOKENS = models.byte_tokenizer()(sample_text()).input_ids[:100]

# A scale, then the exponents of: INC's on Gaudi 2, the plugin's on Gaudi 2, and both on Gaudi 3.
ALIGNED = [
    (0, -8, -8, -55),
    (1e-20, -8, -8, -55),
    (1e-6, -8, -8, -19),
    (0.001, -8, -8, -9),
    (0.00390625, -8, -4, -8),
    (0.004, -4, -4, -7),
    (0.03, -4, -4, -5),
    (0.04, -4, 0, -4),
    (0.0625, -4, 0, -4),
    (0.07, 0, 0, -3),
    (0.5, 0, 0, -1),
    (0.6, 0, 4, 0),
    (1, 0, 4, 0),
    (1.01, 4, 4, 1),
    (17, 4, 4, 5),
    (200, 4, 4, 7),
]


@pytest.mark.parametrize(("scale", "second", "converted", "third"), ALIGNED)
def test_aligned_scales(scale, second, converted, third):
    tensor = torch.tensor(scale, dtype=torch.float32)
    for generation, power, plugins in ("gaudi2", second, converted), ("gaudi3", third, third):
        incs = round_scales_function.ScaleToHwAligned(INCAcceleratorType[generation.upper()])
        assert incs.calc(tensor) == scales.align(scale, generation) == 2.0**power
        assert simulation.aligned_scale(tensor, generation) == 2.0**plugins


def save_fp8(folder, scheme="FP8", **more):
    compressor = fp8_checkpoints.compress(network := models.build("llama"), TOKENS, scheme, **more)
    compressor.update_config(models.save(network, folder))
    return folder


@pytest.fixture
def rows_of(backend_for, cache_dir):
    def rows(model, generation, **settings):
        backend_for(model, load=False, gaudi_device=generation)  # describes it in this process
        given = Settings(model=str(model), cache_dir=cache_dir, gaudi_device=generation, **settings)
        return {row.weights: row for row in measure(given, sample_text(), 100)[1]}

    return rows


def test_the_command_prints_figures_for_both_generations(backend_for, tiny, cache_dir, monkeypatch):
    monkeypatch.setattr(cli, "configure_logging", lambda *_: None)  # the runner's streams close
    backend_for(tiny(), load=False)
    command = [str(tiny()), "--backend=hpu", "--tokens=100", "--json", f"--cache-dir={cache_dir}"]
    aligned = set()
    for generation in "gaudi2", "gaudi3":
        done = CliRunner().invoke(cli.quality, [*command, f"--gaudi-device={generation}"])
        reference, *others = json.loads(done.stdout)["rows"]
        assert (reference["kl"], reference["top_token_agreement"]) == (0, 1)
        assert [row["weights"] for row in others] == ["fp8 maxabs_hw", "fp8 maxabs_pow2"]
        for row in others:
            assert 1e-4 < row["kl"] < 0.05
            assert 0.6 < row["top_token_agreement"] <= 1
            assert row["weight_bytes"] < 0.7 * reference["weight_bytes"]
        aligned.add(others[0]["kl"])
    assert len(aligned) == 2


def test_it_follows_the_configs_method_and_lists(rows_of, tiny, tmp_path):
    def row(**keys):
        path = tmp_path / "quant.json"
        keys |= {"mode": "QUANTIZE", "dump_stats_path": f"{tmp_path}/g3/inc_output"}
        path.write_text(json.dumps(keys))
        (_, found) = rows_of(tiny(), "gaudi3", quant_config=path).values()
        assert list(tmp_path.iterdir()) == [path]  # no measurements to mistake for a card's
        return found

    usual = row()
    assert row(fp8_config="E5M2", scale_method="maxabs_pow2").kl > 2 * usual.kl
    assert row(allowlist={"names": ["gate_up_proj"]}).kl < usual.kl
    assert row(scale_method="act_maxabs_hw_weights_pcs_maxabs_pow2").kl < 2 * usual.kl
    assert row(scale_method="unit_scale").weights == "fp8 unit_scale"
    with pytest.raises(OctavoError, match="only on a card"):
        row(scale_method="maxabs_hw_opt_weight")


def test_gaudi2_clips_what_gaudi3_holds(rows_of, tmp_path):
    network = models.build("llama")
    for layer in network.model.layers:  # the same function, with values in the tens of thousands
        layer.mlp.up_proj.weight *= 2**13
        layer.mlp.down_proj.weight /= 2**13
    folder = models.save(network, tmp_path)
    second, third = (rows_of(folder, card)["fp8 maxabs_hw"].kl for card in ("gaudi2", "gaudi3"))
    assert second > 5 * third


@pytest.mark.parametrize("generation", ["gaudi2", "gaudi3"])
def test_a_checkpoint_is_measured_with_and_without_alignment(rows_of, tiny, tmp_path, generation):
    reference, own, aligned = rows_of(save_fp8(tmp_path), generation).values()
    assert 0 < own.kl < 0.02
    assert 0 < aligned.kl < 0.02
    assert own.kl != aligned.kl
    logits = torch.tensor(models.expected_logits(tiny(), TOKENS[:-1]))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(TOKENS[1:]))
    assert reference.perplexity == pytest.approx(math.exp(loss), rel=0.05)


def test_dynamic_scales_have_nothing_to_align(rows_of, tmp_path):
    folder = save_fp8(tmp_path, "FP8_DYNAMIC")
    _, own = rows_of(folder, "gaudi2").values()
    assert 0 < own.kl < 0.02
    with pytest.raises(OctavoError, match="with static scales"):
        rows_of(folder, "gaudi2", gaudi_aligned_scales=True)


def test_a_checkpoint_is_served_without_inc(backend_for, tmp_path):
    def plan(folder, **settings):
        return backend_for(folder, load=False, gaudi_device="gaudi2", **settings)

    backend = plan(folder := save_fp8(tmp_path / "plain"))
    assert (backend.plan.weights, backend.plan.kv_cache_dtype) == ("fp8", "bf16")
    assert "quantization" not in backend.arguments
    assert "QUANT_CONFIG" not in backend.environment
    assert backend.environment["HPU_ALIGNED_SCALE"] == "false"
    assert plan(folder, gaudi_aligned_scales=True).environment["HPU_ALIGNED_SCALE"] == "true"
    with_cache = save_fp8(tmp_path / "cache", kv_cache_scheme={"type": "float", "num_bits": 8})
    assert plan(with_cache).arguments["kv_cache_dtype"] == "fp8_inc"
    (config := tmp_path / "quant.json").write_text('{"mode": "QUANTIZE"}')
    with pytest.raises(OctavoError, match="in FP8 already"):
        plan(folder, quant_config=config)
