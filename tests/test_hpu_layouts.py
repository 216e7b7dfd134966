"""Measurements serve only the parallel layout and the modules that they were made for."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

from octavo.backends.hpu.calibration.run import calibrate
from octavo.backends.hpu.checkpoint import digest_of
from octavo.cli.commands import check
from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.formats.safetensors import Safetensors
from support import gaudi, models

RELEASED = Path(__file__).parent / "data/calibration-0.2.0"
MODEL = RELEASED / "model"
EXPERTS = {"enable_expert_parallel": True}
MIXTURE = "model.layers.0.mlp.experts.moe_op"


@pytest.fixture
def released(tmp_path):
    """A config from 0.2.0, with its folder moved as the guide says."""

    def move(name, **changes):
        config = shutil.copytree(RELEASED / name, tmp_path / name) / "gaudi3.json"
        keys = json.loads(config.read_text().replace("/cache", str(tmp_path)))
        config.write_text(json.dumps(keys | changes))
        return config

    return move


@pytest.fixture
def plan(backend_for):
    def make(config, cards, **vllm_args):
        settings = {"quant_config": config, "tensor_parallel_size": cards, "vllm_args": vllm_args}
        return backend_for(MODEL, load=False, gaudi_device="gaudi3", **settings)

    return make


@pytest.fixture
def calibrated(cache_dir, open_model, tmp_path):
    """A calibration whose worker is only INC, in this process."""

    def generate(settings, prompts, _):
        keys, split = json.loads(settings.quant_config.read_text()), settings.vllm_args == EXPERTS
        gaudi.measure(MODEL, keys, settings.tensor_parallel_size, prompts, expert_parallel=split)
        return 0

    def run(measured_on, cards=None, **vllm_args):
        open_model(MODEL)
        fields = {"model": str(MODEL), "cache_dir": cache_dir, "gaudi_device": "gaudi3"}
        settings = Settings(**fields, tensor_parallel_size=measured_on, vllm_args=vllm_args)
        return calibrate(settings, {"1": "Rivers"}, tmp_path / str(measured_on), cards, generate)

    return run


def nodes_of(config, rank, size):
    prefix = json.loads(config.read_text())["dump_stats_path"]
    return json.loads(Path(f"{prefix}_hooks_maxabs_{rank}_{size}.json").read_text())["Nodes"]


@pytest.mark.parametrize(
    ("name", "cards", "vllm_args"),
    [("tensor-parallel", 2, {}), ("tensor-parallel", 1, {}), ("expert-parallel", 2, EXPERTS)],
)
def test_a_folder_from_0_2_0_passes_check(released, open_model, cache_dir, name, cards, vllm_args):
    open_model(MODEL)
    flags = f"--quant-config={released(name)}", "--gaudi-device=gaudi3", f"--cache-dir={cache_dir}"
    flags += f"--tensor-parallel-size={cards}", f"--vllm-args={json.dumps(vllm_args)}"
    result = CliRunner().invoke(check, [str(MODEL), *flags])
    assert result.exit_code == 0, result.output
    assert "gaudi3 by its manifest; the weights match" in result.output


@pytest.mark.parametrize(
    ("name", "cards", "vllm_args", "message"),
    [
        ("tensor-parallel", 2, EXPERTS, "made without enable_expert_parallel"),
        ("tensor-parallel", 1, {"pipeline_parallel_size": 2}, "cannot set pipeline_parallel_size"),
        ("tensor-parallel", 1, {"data_parallel_size": 2}, "data_parallel_size slices it otherwise"),
        ("expert-parallel", 2, {}, "made with enable_expert_parallel"),
        ("expert-parallel", 1, EXPERTS | {"data_parallel_size": 2}, "--expand-to 2"),
    ],
)
def test_another_layout_is_refused(released, plan, name, cards, vllm_args, message):
    with pytest.raises(OctavoError, match=message):
        plan(released(name), cards, **vllm_args)


def test_the_digest_is_of_the_stored_bytes_in_any_format(tmp_path):
    torch.manual_seed(0)
    kinds = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int32, torch.uint8
    shapes = (), (0,), (7,), (5000,), (300, 30), (2, 3, 5000)
    tensors = {
        f"{kind} {shape}": (50 * torch.rand(shape)).to(kind) for kind in kinds for shape in shapes
    }
    safetensors.torch.save_file(tensors, path := tmp_path / "model.safetensors")
    stored = dict(safetensors.deserialize(path.read_bytes()))
    expected = hashlib.sha256(b"".join(stored[name]["data"][:4096] for name in sorted(stored)))
    assert digest_of(Safetensors([path])) == expected.hexdigest()


def test_one_card_needs_all_the_experts(released, plan):
    """Intel's script leaves this, if it unifies without being told of expert parallelism."""
    config = released("expert-parallel")
    for path in config.parent.glob("*/*_0_2.*"):
        path.rename(path.with_name(path.name.replace("_0_2.", "_0_1.")))
    with pytest.raises(OctavoError, match="2 experts for each card, not 4"):
        plan(config, 1)


@pytest.mark.parametrize("cards", [1, 4])
def test_experts_keep_their_own_ranges_on_any_number_of_cards(calibrated, plan, tmp_path, cards):
    config = calibrated(2, cards, **EXPERTS)
    # What INC itself measures on that many cards.
    (direct := tmp_path / "direct.json").write_text(
        json.dumps({"dump_stats_path": f"{tmp_path}/a"})
    )
    tokens = [models.byte_tokenizer().encode("Rivers")]
    gaudi.measure(MODEL, json.loads(direct.read_text()), cards, tokens, expert_parallel=True)
    for rank in range(cards):
        got = nodes_of(config, rank, cards)
        expected = {
            name: node for name, node in nodes_of(direct, rank, cards).items() if MIXTURE in name
        }
        for nodes in got, expected:
            del nodes[MIXTURE]["outputs"][0]  # the sum over a card's experts, which has no scale
        assert got == expected
    assert plan(config, cards, **EXPERTS) and plan(config, 2, **EXPERTS)
    assert plan(config, 1, **EXPERTS, data_parallel_size=2)


def test_the_manifest_records_the_layout(calibrated, plan):
    config = calibrated(2, **EXPERTS)
    (path,) = config.parent.glob("*/*manifest.json")
    manifest = json.loads(path.read_text())
    assert (manifest["tensor_parallel_size"], manifest["expert_parallel"]) == (2, True)
    path.write_text(json.dumps(manifest | {"expert_parallel": False}))
    with pytest.raises(OctavoError, match="made without"):
        plan(config, 2, **EXPERTS)


def test_mixtral_gets_intels_config(calibrated):
    keys = json.loads(calibrated(1).read_text())
    assert (keys["scale_format"], keys["blocklist"]["names"]) == ("CONST", ["self_attn", "lm_head"])


@pytest.mark.parametrize(
    ("cards", "vllm_args", "message"),
    [
        (4, {}, "must divide --tensor-parallel-size 2"),
        (3, EXPERTS, "cannot share the model's 4 experts"),
        (None, {"data_parallel_size": 2}, "cannot calibrate with data_parallel_size"),
    ],
)
def test_a_layout_that_cannot_be_calibrated_is_refused(calibrated, cards, vllm_args, message):
    with pytest.raises(OctavoError, match=message):
        calibrated(2, cards, **vllm_args)


def test_a_blocklist_may_grow_but_not_shrink(released, plan):
    assert plan(released("tensor-parallel", blocklist={"names": ["o_proj", "lm_head"]}), 2)
    with pytest.raises(OctavoError, match='blocklist lacks the name "lm_head"'):
        plan(released("expert-parallel", blocklist={"names": ["o_proj"]}), 2, **EXPERTS)
