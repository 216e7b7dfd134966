"""The `octavo` command, and the disk cache behind it."""

import json
import os
import resource
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch

from support import models
from support.executors import logits_of
from support.servers import PYTHON


@pytest.fixture
def octavo(cache_dir):
    def run(*arguments, environment=(), **options):
        command = [PYTHON, "-m", "octavo", *map(str, arguments), f"--cache-dir={cache_dir}"]
        environment = os.environ | dict(environment)
        return subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=200, **options
        )

    return run


@pytest.fixture
def hub():
    """A Hugging Face endpoint that refuses everything, as the real one does for these names."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(403 if "gated" in self.path else 404)
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, asked
        server.shutdown()


def assert_one_line(done, cause):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert cause in done.stderr.splitlines()[-1]


def test_check_explains_without_weights_and_follows_affinity(octavo, tiny, tmp_path):
    folder = shutil.copytree(
        tiny(), tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (config := tmp_path / "octavo.yaml").write_text(
        f"model: {folder}\napi_key: hush\nkv_cache_dtype: FP8_E5M2"
    )
    one_core = {min(os.sched_getaffinity(0))}
    done = octavo("check", "--config", config, preexec_fn=lambda: os.sched_setaffinity(0, one_core))
    facts = {
        name: text.strip()
        for name, _, text in (line.partition(":") for line in done.stdout.splitlines())
    }
    assert facts["Back end"].startswith("cpu")
    assert facts["KV cache"] == "fp8_e5m2 (from --kv-cache-dtype)"
    assert facts["Threads"].startswith("1 (")
    assert "hush" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("no/such-model", "Check its spelling"),
        ("a/gated", "is gated"),
        ("./nowhere", "not a folder"),
        ("a b", "neither"),
    ],
)
def test_a_model_that_cannot_be_had(octavo, hub, model, cause):
    assert_one_line(octavo("serve", model, "--port=0", environment=hub[0]), cause)


def test_other_start_up_failures_are_one_line(octavo, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(
            octavo("serve", tiny(), f"--port={taken.getsockname()[1]}"), "already in use"
        )
    assert_one_line(
        octavo("serve", tiny(), "--port=0", "--kv-cache-size=1PiB"), "Too little memory"
    )
    assert_one_line(
        octavo("check", tiny(), "--weights=int3"), "Choose from: auto, bf16, int8, int6"
    )
    assert_one_line(octavo("serve", tiny(), "--port=0", "--chat-template=nowhere"), "Cannot read")


def test_a_cached_model_needs_no_network(octavo, hub, backend_for):
    backend_for(models.SMOL)
    environment, asked = hub
    assert octavo("prepare", models.SMOL, environment=environment).returncode == 0
    assert not asked


def test_two_replicas_prepare_one_entry_and_a_full_disk_leaves_none(
    octavo, tiny, tmp_path, cache_dir
):
    folder = shutil.copytree(tiny(), tmp_path / "contested")
    full = octavo(
        "prepare",
        folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2),
    )
    assert_one_line(full, "Cannot write to the cache")
    assert [path.suffix for path in cache_dir.glob("models/contested-cpu-*")] == [".lock"]
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: octavo("prepare", folder), range(2)))
    assert [done.returncode for done in both] == [0, 0]
    assert sum("Converting weights" in done.stderr for done in both) == 1


def test_truncated_and_stale_entries_are_rebuilt(tmp_path, backend_for, cache_dir):
    folder = models.save("llama", tmp_path / "changing")

    def logits():
        loaded = backend_for(folder, weights="int8", kv_cache_dtype="int8")  # no layer is spared
        return logits_of(loaded.executor, models.TOKENS)

    before = logits()
    (packed,) = cache_dir.glob("models/changing-cpu-*/weights.bin")
    os.truncate(packed, 1000)
    (folder / "server.log").write_text("This is not part of the model.")
    assert np.array_equal(logits(), before)
    assert list(cache_dir.glob("models/changing-cpu-*/weights.bin")) == [packed]
    (model := models.build("llama")).model.norm.weight.mul_(2)
    models.save(model, folder)
    assert models.relative_error(logits(), 2 * before) < 1e-3


def test_a_damaged_checkpoint_is_named(octavo, tiny, tmp_path):
    os.truncate(shutil.copytree(tiny(), tmp_path / "cut") / "model.safetensors", 5000)
    assert_one_line(octavo("prepare", tmp_path / "cut"), "model.safetensors is damaged")


def test_quality_agrees_with_transformers_and_needs_no_torch(octavo, tiny, tmp_path, backend_for):
    for weights in "auto", "int8", "bf16", "int6", "int5", "int4":
        backend_for(tiny(), weights=weights)
    text = "Línea uno.\nLine two, which is a little longer.\n" * 3
    (data := tmp_path / "text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    done = octavo(
        "quality", tiny(), "--data", data, "--json", environment={"PYTHONPATH": str(tmp_path)}
    )
    report = json.loads(done.stdout)
    rows = {(row["weights"], row["kv_cache_dtype"]): row for row in report["rows"]}
    tokens = models.byte_tokenizer()(text).input_ids
    loss = models.reference_model(tiny())(
        torch.tensor([tokens]), labels=torch.tensor([tokens])
    ).loss
    assert report["tokens"] == len(tokens)
    assert rows["bf16", "bf16"]["perplexity"] == pytest.approx(float(loss.exp()), rel=0.005)
    costs = [rows["bf16", cache]["kl"] for cache in ("bf16", "int8", "fp8_e4m3", "fp8_e5m2")]
    assert 0 == costs[0] < costs[1] < costs[2] < costs[3]
    costs = [rows[weights, "bf16"]["kl"] for weights in ("int8", "int6", "int5", "int4")]
    assert costs == sorted(set(costs))
    assert rows["int8", "bf16"]["weight_bytes"] * 2 == rows["bf16", "bf16"]["weight_bytes"]
    assert rows["auto", "auto"]["cache_bytes_per_token"] == 2 * 2 * 2 * (64 + 4)
    assert len(octavo("quality", tiny(), "--kv-cache-dtype=int8").stdout.splitlines()) == 4
