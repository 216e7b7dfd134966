"""`octavo calibrate`, with real processes, real Neural Compressor and a stand-in for the card."""

import codecs
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from octavo.backends.hpu.calibration.prompts import read_prompts, tokenize
from octavo.backends.hpu.calibration.ranges import fix_cache_ranges
from octavo.backends.hpu.measurements import Node
from octavo.diagnostics.errors import OctavoError
from support import gaudi, models
from support.servers import wait_for

TESTS = Path(__file__).parent
RECORDS = [
    {"text": "Rivers run to the sea."},
    {"messages": [{"role": "user", "content": "Why?"}]},
    {"system_prompt": "Be brief.", "question": "How far?"},
]
ATTENTION = "model.layers.1.self_attn.attn.impl"


def on_card(notes, fault=""):
    path = f"{TESTS / 'support/gaudi_card'}{os.pathsep}{TESTS}"
    return {"PYTHONPATH": path, "CARD": fault, "CARD_NOTES": str(notes)}


def events_in(notes):
    return [json.loads(line) for line in notes.read_text().splitlines()] if notes.exists() else []


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def calibrate(tiny, cache_dir, backend_for, tmp_path_factory):
    backend_for(tiny(), load=False)  # describes the model here, where that is quick
    data = tmp_path_factory.mktemp("data") / "prompts.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))

    def start(output, notes, *flags, fault=""):
        command = [sys.executable, "-m", "octavo", "calibrate", tiny(), f"--data={data}", *flags]
        return subprocess.Popen(
            [*command, f"--output={output}", f"--cache-dir={cache_dir}", "--gaudi-device=gaudi3"],
            env=os.environ | on_card(notes, fault),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.fixture(scope="module")
def run(calibrate, tmp_path_factory):
    """Measured on two cards, and unified for one."""
    output, notes = tmp_path_factory.mktemp("output"), tmp_path_factory.mktemp("notes") / "notes"
    process = calibrate(output, notes, "--tensor-parallel-size=2", "--unify-to=1")
    printed, log = process.communicate()
    assert process.returncode == 0, log
    keys = json.loads((config := Path(printed.strip())).read_text())
    return SimpleNamespace(output=output, config=config, keys=keys, events=events_in(notes))


def nodes_of(keys, suffix):
    return json.loads(Path(f"{keys['dump_stats_path']}_hooks_{suffix}.json").read_text())["Nodes"]


def test_it_measures_each_prompt_and_shuts_down_once(run):
    start, shutdown = run.events
    assert (start["kv_cache_dtype"], start["VLLM_SKIP_WARMUP"]) == ("auto", "true")
    assert list(map(models.byte_tokenizer().decode, shutdown["prompts"])) == [
        "<s>Rivers run to the sea.",
        "<s>user: Why?\nassistant:",
        "<s>system: Be brief.\nuser: How far?\nassistant:",
    ]
    assert not psutil.pid_exists(start["pid"])


def test_the_cache_is_fixed_and_the_ranks_are_unified(run, tiny, tmp_path):
    raw_keys = {"dump_stats_path": f"{tmp_path}/raw"}
    gaudi.measure(tiny(), raw_keys, 2, run.events[1]["prompts"])
    raw = [nodes_of(raw_keys, f"maxabs_{rank}_2") for rank in (0, 1)]
    fixed = [nodes_of(run.keys, f"maxabs_{rank}_2") for rank in (0, 1)]
    for before, after in zip(raw, fixed, strict=True):
        for product, cache in ("matmul_qk", "k_cache"), ("matmul_av", "v_cache"):
            for layer in ATTENTION, ATTENTION.replace("1", "0"):
                inputs = before[f"{layer}.{product}"]["inputs"]
                assert inputs[1] != before[f"{layer}.{cache}"]["inputs"][0]
                inputs[1] = before[f"{layer}.{cache}"]["inputs"][0]
        assert after == before
    assert fixed[0] != fixed[1]
    for name, node in nodes_of(run.keys, "maxabs_0_1").items():
        one, other = fixed[0][name], fixed[1][name]
        assert node["inputs"] == list(map(max, one["inputs"], other["inputs"]))
        if "params" in one:
            assert node["params"]["weight"] == max(
                each["params"]["weight"] for each in (one, other)
            )


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (1, 2)])
def test_inc_quantizes_from_the_rewritten_files(run, tiny, tmp_path, rank, size):
    folder = shutil.copytree(Path(run.keys["dump_stats_path"]).parent, tmp_path / "copy")
    keys = run.keys | {
        "dump_stats_path": f"{folder}/inc_output",
        "scale_method": "maxabs_arbitrary",
    }
    gaudi.convert(tiny(), keys, "gaudi3", rank, size)
    ranges = nodes_of(keys, f"maxabs_{rank}_{size}")
    made = nodes_of(keys, f"maxabs_MAXABS_ARBITRARY_{rank}_{size}")
    assert made.keys() == ranges.keys()
    for name, node in ranges.items():
        expected = [tensor[0][0] / (448 * 0.25) for tensor in node["inputs"]]
        assert made[name]["inputs"] == pytest.approx(expected, rel=0.01)
    assert made[f"{ATTENTION}.matmul_qk"]["inputs"][1] == made[f"{ATTENTION}.k_cache"]["inputs"][0]


def test_serve_takes_the_config_as_it_is(run, serve, tmp_path):
    environment = on_card(tmp_path / "notes") | {"QUANT_CONFIG": str(run.config)}
    server = serve("--backend=hpu", "--gaudi-device=gaudi3", environment=environment)
    assert server.complete(max_tokens=1).status_code == 200
    server.process.terminate()
    assert server.process.wait(20) == 0
    start, _ = events_in(tmp_path / "notes")
    assert (start["quantization"], start["kv_cache_dtype"]) == ("inc", "fp8_inc")
    assert "gaudi3 by its manifest; the weights match" in server.log


def test_the_manifest_knows_the_card_and_the_weights(run, backend_for, tiny, tmp_path):
    def check(model, card="gaudi3"):
        return backend_for(model, load=False, gaudi_device=card, quant_config=run.config)

    network = models.build("llama")
    resharded = models.save(network, tmp_path / "resharded", max_shard_size="200KB")
    assert "the weights match" in check(resharded).plan.reasons["Measurements"]
    with pytest.raises(OctavoError, match="from gaudi3, not gaudi2"):
        check(tiny(), "gaudi2")
    with pytest.raises(OctavoError, match="its model_type is llama, not mistral"):
        check(tiny("mistral"))
    network.model.layers[1].self_attn.v_proj.weight *= 1.02
    with pytest.raises(OctavoError, match="its weights differ"):
        check(models.save(network, tmp_path / "tuned"))


def test_a_manifest_in_the_first_format_still_opens(run, backend_for, tiny, tmp_path):
    folder = shutil.copytree(Path(run.keys["dump_stats_path"]).parent, tmp_path / "copy")
    config = tmp_path / "quant.json"
    config.write_text(json.dumps(run.keys | {"dump_stats_path": f"{folder}/inc_output"}))
    path = folder / "inc_output_manifest.json"
    first = {
        "format": 1,
        "model": "tiny",
        "shape": {"model_type": "llama", "hidden_size": 128},
        "weights_digest": json.loads(path.read_text())["weights_digest"],
        "device": "gaudi3",
        "added_later": True,
    }
    path.write_text(json.dumps(first))
    backend = backend_for(tiny(), load=False, gaudi_device="gaudi3", quant_config=config)
    assert "the weights match" in backend.plan.reasons["Measurements"]
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(OctavoError, match="a later Octavo"):
        backend_for(tiny(), load=False, gaudi_device="gaudi3", quant_config=config)


@pytest.mark.parametrize(
    ("fault", "message", "shutdowns"),
    [
        ("endless", "Interrupted", 1),
        ("unwritten", "INC did not save its measurements", 1),
        ("crash", "Measuring failed", 0),
    ],
)
def test_a_run_that_fails_leaves_the_earlier_one_whole(
    run, calibrate, tmp_path, fault, message, shutdowns
):
    before, notes = contents_of(run.output), tmp_path / "notes"
    process = calibrate(run.output, notes, fault=fault)
    if fault == "endless":
        assert any("Measuring on 3 prompts" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
    _, log = process.communicate()
    assert process.returncode == 1
    assert message in log.splitlines()[-1]
    assert "Traceback" not in log
    assert contents_of(run.output) == before
    start, *rest = events_in(notes)
    assert [event["event"] for event in rest] == ["shutdown"] * shutdowns
    wait_for(lambda: not psutil.pid_exists(start["pid"]))


def test_latent_attention_has_one_cache_for_both_products():
    nodes = {
        "a.impl.latent_cache_k": Node([[[9.0]]]),
        "a.impl.matmul_qk": Node([[[1.0]], [[2.0]]]),
        "a.impl.matmul_av": Node([[[3.0]], [[4.0]]]),
    }
    fix_cache_ranges(nodes)
    assert nodes["a.impl.matmul_qk"].inputs == [[[1.0]], [[9.0]]]
    assert nodes["a.impl.matmul_av"].inputs == [[[3.0]], [[9.0]]]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_data_reads_the_same_however_it_was_saved(tmp_path, name):
    texts = ["One café", "Two\u2028halves", "Three"]
    as_json = [json.dumps({"prompt": text}, ensure_ascii=False) for text in texts]
    lines = texts if name == "a.txt" else as_json
    (tmp_path / name).write_bytes(codecs.BOM_UTF8 + " \r\n\r\n".join(["", *lines]).encode())
    assert list(read_prompts(tmp_path / name, 9).values()) == texts
    assert list(read_prompts(tmp_path / name, 2).values()) == texts[:2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "holds no prompts"),
        (b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        (b'{"input": "a"}', "line 1 has no prompt"),
        (b'{"messages": [{"role": "user"}]}', "line 1 has no prompt"),
        ("a".encode("utf-16"), "Save it as UTF-8"),
        (None, "past the limit of 256 MiB"),
    ],
)
def test_bad_data_is_named(tmp_path, content, message):
    (path := tmp_path / "data").write_bytes(content or b"")
    if not content:
        os.truncate(path, 1 << 30)
    with pytest.raises(OctavoError, match=message):
        read_prompts(path, 9)


def test_a_long_prompt_is_cut(backend_for, tiny):
    model = backend_for(tiny(), load=False).model
    assert list(map(len, tokenize({"1": "a" * 999, "2": "b"}, model, None, 50))) == [50, 2]
