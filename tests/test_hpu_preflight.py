"""The hpu back end's plan and preflight, on files that Neural Compressor really wrote."""

import codecs
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from octavo.backends.hpu import scales
from octavo.backends.hpu.device import detect_gaudi
from octavo.backends.hpu.inc_config import IncConfig
from octavo.diagnostics.errors import OctavoError
from support import gaudi, models

FIRST = "inc_output_hooks_maxabs_0_1"
DYNAMIC = {"dynamic_quantization": True, "scale_method": "maxabs_pcs_pow2"}
PER_CHANNEL = {"scale_method": "act_maxabs_hw_weights_pcs_maxabs_pow2"}
POW2 = {"rounding_method": "POW2", "backoff": 0.5}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in "QUANT_CONFIG", "RUNTIME_SCALE_PATCHING", "PT_HPU_LAZY_MODE", "VLLM_SKIP_WARMUP":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def measured(tiny, tmp_path_factory):
    """For one card and for two."""
    folder = tmp_path_factory.mktemp("measured")
    for size in 1, 2:
        keys = {"dump_stats_path": f"{tmp_path_factory.mktemp('run')}/inc_output"}
        gaudi.measure(tiny(), keys, size, [models.TOKENS])
        shutil.copytree(Path(keys["dump_stats_path"]).parent, folder, dirs_exist_ok=True)
    return folder


@pytest.fixture
def folder(measured, tmp_path):
    """As Intel's script lays them out, with no manifest."""
    return shutil.copytree(measured, tmp_path / "g2")


@pytest.fixture
def keys(folder):
    """As Intel's script writes them."""
    nothing = {"types": [], "names": []}
    return {
        "method": "HOOKS",
        "mode": "QUANTIZE",
        "observer": "maxabs",
        "scale_method": "maxabs_hw",
        "allowlist": nothing,
        "blocklist": nothing,
        "quantize_weight": False,
        "dump_stats_path": str(folder / "inc_output"),
    }


@pytest.fixture
def plan(backend_for, tiny, tmp_path):
    def make(content=None, model=None, **settings):
        if content is not None:
            settings["quant_config"] = path = tmp_path / "quant.json"
            path.write_bytes(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )
        return backend_for(model or tiny(), load=False, **{"gaudi_device": "gaudi2"} | settings)

    return make


def test_intels_files_are_served_through_inc(plan, keys, tmp_path):
    backend = plan(keys, tensor_parallel_size=2)
    wanted = {"quantization": "inc", "kv_cache_dtype": "fp8_inc", "tensor_parallel_size": 2}
    assert wanted.items() <= backend.arguments.items()
    assert backend.environment["QUANT_CONFIG"] == str(tmp_path / "quant.json")
    assert "one weight's range matches" in backend.plan.reasons["Measurements"]
    assert "will compute" in backend.plan.reasons["Scales"]


def test_check_needs_no_vllm_torch_or_card(plan, keys, tiny, cache_dir, tmp_path):
    plan(keys)
    command = [sys.executable, "-X", "importtime", "-m", "octavo", "check", tiny()]
    command += ["--backend=hpu", "--gaudi-device=gaudi2", f"--cache-dir={cache_dir}"]
    environment = os.environ | {"QUANT_CONFIG": str(tmp_path / "quant.json")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "fp8 (by INC, maxabs_hw" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "octavo.backends.hpu.preflight" in imported
    assert not imported & {"torch", "vllm", "neural_compressor"}

    command.append("--tensor-parallel-size=4")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "made for --tensor-parallel-size 1 or 2" in done.stderr
    assert "Traceback" not in done.stderr


def test_without_a_config_the_model_is_served_in_bf16(plan):
    backend = plan()
    assert backend.plan.reasons["Weights"].startswith("bf16 (no INC config")
    assert backend.arguments["kv_cache_dtype"] == "auto"
    assert "quantization" not in backend.arguments
    assert "QUANT_CONFIG" not in backend.environment


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_metod": "maxabs_hw"}, 'Did you mean "scale_method"'),
        ({"blocklist": {"name": []}}, 'blocklist: "name" is not a key.*Did you mean "names"'),
        ({"mode": "quantize"}, '"quantize". Write "mode": "QUANTIZE", in capitals'),
        ({"mode": "LOAD"}, 'mode is "LOAD". Write'),
        ({"mode": "MEASURE"}, "serving needs QUANTIZE"),
        ({"mode": None}, "mode is missing"),
        ({"blocklist": {"names": "lm_head"}}, r'names must be a list. Write \["lm_head"\]'),
        ({"allowlist": {"types": "Linear"}}, "allowlist.types must be a list"),
        ({"blocklist": ["lm_head"]}, "blocklist: must be a JSON object"),
        ({"blocklist": {"names": ["*.gate"]}}, "valid regular expression"),
        ({"observer": "MAXABS"}, "observer: Input should be 'maxabs'"),
        ({"seperate_measure_files": "false"}, "valid boolean"),
        ({"dump_stats_path": "stats"}, "folder and prefix"),
        ({"dump_stats_path": "/moved/g2/inc_output"}, "set dump_stats_path to .*/g2/inc_output"),
        ({"dump_stats_path": "/nowhere/inc_output"}, "No measurements.*Run `octavo calibrate`"),
        ({"scale_method": "maxabs"}, "Choose from: unit_scale"),
        ({"scale_method": {"default": {"weight": POW2}}}, "one of INC's named methods"),
        ({"scale_method": {"default": {"weights": POW2}}}, 'Did you mean "weight"'),
        (PER_CHANNEL, "Set RUNTIME_SCALE_PATCHING=0"),
        ({"scale_method": "maxabs_pcs_pow2"}, 'Add "dynamic_quantization": true'),
        ({"dynamic_quantization": True}, "Use maxabs_pcs_pow2"),
        (DYNAMIC | {"use_qdq": True}, "cannot be used with use_qdq"),
        (DYNAMIC, "VLLM_DYNAMIC_KV_QUANT=1"),
        ({"device_for_scales": "GAUDI3"}, "GAUDI3 cannot be used on gaudi2"),
    ],
)
def test_a_mistake_in_the_config_is_named(plan, keys, change, message):
    with pytest.raises(OctavoError, match=message) as raised:
        plan({key: value for key, value in (keys | change).items() if value is not None})
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"mode": "QUANTIZE"\n"a": 1}', "is not JSON.*line 2"),
        (b"", "is not JSON"),
        (b"[]", "must hold a JSON object"),
        (codecs.BOM_UTF8 + b"{}", "without BOM"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_malformed_config_is_named(plan, content, message):
    with pytest.raises(OctavoError, match=message):
        plan(content)


def test_a_missing_config_is_named(plan, monkeypatch):
    monkeypatch.setenv("QUANT_CONFIG", "/nowhere/quant.json")
    with pytest.raises(OctavoError, match=r"Cannot read /nowhere/quant\.json"):
        plan()
    monkeypatch.setenv("QUANT_CONFIG", "")
    with pytest.raises(OctavoError, match="set but empty"):
        plan()


@pytest.mark.parametrize(
    ("change", "environment", "cache"),
    [
        (PER_CHANNEL, {"RUNTIME_SCALE_PATCHING": "0"}, "fp8_inc"),
        (PER_CHANNEL, {"PT_HPU_LAZY_MODE": "1"}, "fp8_inc"),
        ({"scale_method": "unit_scale", "dump_stats_path": ""}, {}, "fp8_inc"),
        (DYNAMIC | {"dump_stats_path": ""}, {"VLLM_DYNAMIC_KV_QUANT": "1"}, "fp8_inc"),
        ({"scale_method": {"default": {"weight": POW2, "activation": POW2}}}, {}, "fp8_inc"),
        ({"scale_format": "const", "recalc_scales": "True"}, {}, "fp8_inc"),
        ({"blocklist": {"names": ["self_attn"]}}, {}, "auto"),
    ],
)
def test_what_inc_accepts_passes(plan, keys, monkeypatch, change, environment, cache):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    content = json.dumps(keys | change, indent=2).replace("\n", " \r\n").encode()
    assert plan(content).arguments["kv_cache_dtype"] == cache


def test_the_keys_and_methods_are_incs_own(keys, tmp_path):
    from neural_compressor.torch.algorithms.fp8_quant._core.scale_methods import scale_method_config
    from neural_compressor.torch.algorithms.fp8_quant._quant_common.quant_config import Fp8cfg

    assert {
        name.name: tuple(
            tuple(getattr(pair[part], field).name for field in scales.Rule._fields)
            for part in (scale_method_config.CfgStr.WEIGHT, scale_method_config.CfgStr.ACTIVATION)
        )
        for name, pair in scale_method_config.scale_method_config_mapping.items()
    } == scales.METHODS
    theirs = Fp8cfg.parse({"use_qdq": True, "scale_method": "unit_scale"}).cfg.keys()
    internal = {"local_rank", "global_rank", "world_size", "device_type", "use_stats_files"}
    assert theirs - internal == IncConfig.model_fields.keys() - {"method", "quantize_weight"}


def test_a_missing_rank_is_named(plan, keys, folder):
    (folder / "inc_output_hooks_maxabs_1_2.npz").unlink()
    with pytest.raises(OctavoError, match=r"rank 1 of 2: .*_1_2\.npz is missing"):
        plan(keys, tensor_parallel_size=2)


@pytest.mark.parametrize("suffix", [".npz", ".json"])
def test_a_half_written_file_is_named(plan, keys, folder, suffix):
    os.truncate(folder / (FIRST + suffix), 300)
    with pytest.raises(OctavoError, match=f"{suffix} is cut short"):
        plan(keys)


def test_a_range_that_overflowed_is_named(plan, keys, folder):
    content = json.loads((path := folder / f"{FIRST}.json").read_text())
    content["Nodes"]["model.layers.1.self_attn.o_proj"]["inputs"] = [[[float("inf")]]]
    path.write_text(json.dumps(content))
    with pytest.raises(OctavoError, match=r"no finite range for model\.layers\.1"):
        plan(keys)


def test_the_mask_in_a_softmaxs_input_is_no_overflow(plan, keys, folder):
    """As INC measures the plugin's unfused attention."""
    content = json.loads((path := folder / f"{FIRST}.json").read_text())
    softmax = {"inputs": [[[float("inf")]]], "outputs": [[[1.0]]]}
    content["Nodes"]["model.layers.1.self_attn.attn.impl.softmax"] = softmax
    path.write_text(json.dumps(content))
    assert "modules in" in plan(keys).plan.reasons["Measurements"]


def test_nothing_is_unpickled(plan, keys, folder, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    with zipfile.ZipFile(path := folder / f"{FIRST}.npz") as archive:
        header = archive.read("arr_0.npy").partition(b"\n")[0]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("arr_0.npy", header + b"\n" + pickle.dumps(Marker()))
    plan(keys)
    assert not (tmp_path / "unpickled").exists()


def test_measurements_of_another_generation_are_refused(plan, keys, folder):
    with pytest.raises(OctavoError, match="are from gaudi2, not gaudi3"):
        plan(keys, gaudi_device="gaudi3")
    unnamed = folder.rename(folder.with_name("stats"))
    with pytest.raises(OctavoError, match="Name that folder g2 or g3"):
        plan(keys | {"dump_stats_path": f"{unnamed}/inc_output"})


def test_measurements_of_another_model_are_refused(plan, keys, tiny, tmp_path):
    deeper = models.save(models.build("llama", num_hidden_layers=3), tmp_path / "deeper")
    with pytest.raises(OctavoError, match="another model: its num_hidden_layers is 2, not 3"):
        plan(keys, deeper)
    with pytest.raises(OctavoError, match="another model: its largest weight"):
        plan(keys, tiny("llama2"))


def test_measurements_from_a_cpu_are_refused(plan, keys, tiny):
    prompts = [torch.tensor([models.TOKENS])]
    gaudi.measure(tiny(), keys, 1, prompts, build=lambda *_: models.build("llama"))
    for lists in {}, {"blocklist": {"names": ["self_attn"]}}:
        with pytest.raises(OctavoError, match="made on a CPU"):
            plan(keys | lists)


@pytest.mark.parametrize("method", ["maxabs_hw", "maxabs_pow2", "maxabs_arbitrary"])
@pytest.mark.parametrize(("card", "other"), [("gaudi2", "gaudi3"), ("gaudi3", "gaudi2")])
def test_scales_cached_for_another_generation_are_refused(
    plan, keys, folder, tiny, method, card, other
):
    folder = folder.rename(folder.with_name(f"g{card[-1]}"))
    keys |= {"scale_method": method, "dump_stats_path": f"{folder}/inc_output"}
    gaudi.convert(tiny(), keys, card)
    assert plan(keys, gaudi_device=card).plan.reasons["Scales"].startswith("cached")
    gaudi.convert(tiny(), keys | {"recalc_scales": True}, other)
    with pytest.raises(OctavoError, match=f"scales are for {other}, not {card}. Delete"):
        plan(keys, gaudi_device=card)
    assert (
        "compute" in plan(keys | {"recalc_scales": True}, gaudi_device=card).plan.reasons["Scales"]
    )


def test_the_folder_must_be_writable_until_scales_are_cached(plan, keys, folder, tiny, monkeypatch):
    if os.geteuid() == 0:  # permissions do not bind root
        monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & stat.S_IWUSR)
    gaudi.convert(tiny(), keys, "gaudi2")
    folder.chmod(0o555)
    assert plan(keys).plan.reasons["Scales"].startswith("cached")
    with pytest.raises(OctavoError, match="not writable"):
        plan(keys | {"scale_method": "maxabs_pow2"})
    folder.chmod(0o755)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_dtype": "fp8_inc"}, "there are no scales for it"),
        ({"gaudi_aligned_scales": True}, "is for FP8 checkpoints with static scales"),
        ({"vllm_args": {"quantization": "inc"}}, "Use --quant-config"),
        ({"vllm_args": {"dtype": "float32"}}, "dtype on Gaudi, where it is bfloat16"),
        ({"vllm_args": {"async_scheduling": False}}, "cannot set async_scheduling"),
        ({"vllm_args": {"speculative_config": {"method": "ngram"}}}, "not greedy"),
        ({"max_model_len": 100}, "must be at least 128"),
        ({"vllm_args": {"block_size": "big"}}, "block_size in --vllm-args must be a whole number"),
        ({"vllm_args": {"cpu_offload_gb": 4}}, "would ignore it"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(plan, settings, message):
    with pytest.raises(OctavoError, match=message):
        plan(**settings)


def test_arguments_that_change_nothing_are_accepted(plan):
    harmless = {"pipeline_parallel_size": 1, "dtype": "auto", "enable_dbo": False}
    assert plan(vllm_args=harmless).arguments["dtype"] == "bfloat16"


def test_lists_wider_than_those_of_intels_measuring_config_are_refused(plan, keys, tmp_path):
    linear = {"allowlist": {"types": ["Linear", "VLLMKVCache"]}}
    measuring = keys | linear | {"mode": "MEASURE", "blocklist": {"types": ["Softmax"]}}
    (tmp_path / "maxabs_measure_g2.json").write_text(json.dumps(measuring))
    with pytest.raises(OctavoError, match='blocklist lacks the type "Softmax"'):
        plan(keys | linear)
    with pytest.raises(OctavoError, match='allowlist must keep to the type "Linear"'):
        plan(keys | {"blocklist": measuring["blocklist"]})
    assert plan(measuring | {"mode": "QUANTIZE"})
    assert plan(keys | {"ignore_modules_wo_measures": True})


def test_inc_fails_only_in_a_request_on_a_module_that_was_not_measured(keys, tiny):
    gaudi.measure(tiny(), keys | {"blocklist": {"names": ["o_proj"]}}, 1, [models.TOKENS])
    layer = gaudi.convert(tiny(), keys, "gaudi2").model.layers[0].self_attn.o_proj
    with pytest.raises(Exception, match="no measures were supplied"):
        layer(torch.zeros(1, 256))


def test_compiled_graphs_are_kept_apart_for_each_way_of_serving(plan, keys, cache_dir, monkeypatch):
    def graph_cache(*content, **settings):
        return plan(*content, **settings).environment["PT_HPU_RECIPE_CACHE_CONFIG"]

    folder, is_emptied, megabytes = graph_cache().split(",")
    assert (Path(folder).parent, is_emptied, megabytes) == (cache_dir, "False", "8192")
    assert graph_cache(max_model_len=256) == graph_cache()
    others = (
        graph_cache(keys),
        graph_cache(gaudi_device="gaudi3"),
        graph_cache(tensor_parallel_size=2),
    )
    assert len({graph_cache(), *others}) == 4
    monkeypatch.setenv("PT_HPU_RECIPE_CACHE_CONFIG", "/mine,True,1")
    assert graph_cache() == "/mine,True,1"


def test_the_cost_of_a_long_context_is_told(plan, tmp_path):
    long = models.save(models.build("llama", max_position_embeddings=131072), tmp_path / "long")
    told = plan(model=long).plan.reasons["Warm-up"]
    assert "223 shapes" in told and "--max-model-len 8192" in told
    assert "about 125 shapes;" in plan(model=long, max_model_len=8192).plan.reasons["Warm-up"]


@pytest.mark.parametrize(("value", "passed"), [("yes", "true"), ("On", "true"), ("0", "false")])
def test_the_plugins_switches_keep_their_meaning(plan, monkeypatch, value, passed):
    monkeypatch.setenv("VLLM_SKIP_WARMUP", value)
    assert plan().environment["VLLM_SKIP_WARMUP"] == passed


def test_skipping_the_warm_up_lengthens_the_timeouts(plan):
    warm, cold = plan(), plan(gaudi_skip_warmup=True)
    assert [each.environment["VLLM_SKIP_WARMUP"] for each in (warm, cold)] == ["false", "true"]
    assert cold.stall_timeout > warm.stall_timeout > warm.settings.stall_timeout
    assert int(cold.environment["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"]) == cold.stall_timeout
    assert plan(stall_timeout=7).stall_timeout == 7


@pytest.mark.parametrize(
    ("name", "generation"),
    [("GAUDI2 HL-288", "gaudi2"), ("GAUDI3D", "gaudi3"), ("GAUDI", None), (None, None)],
)
def test_the_card_is_detected(tmp_path, name, generation):
    (device := tmp_path / "sys/class/accel/accel3/device").mkdir(parents=True)
    if name:
        (device / "device_type").write_text(f"{name}\n")
    assert detect_gaudi(tmp_path) == generation
