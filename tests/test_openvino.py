"""The `openvino` back end: conversion, the graph changes and its settings."""

import json
import resource
import shutil
import subprocess
import sys

import numpy as np
import openvino as ov
import pytest
import torch

from octavo.backends.openvino import graph
from octavo.diagnostics.errors import OctavoError
from octavo.engine.interfaces import Batch, Chunk
from octavo.protocol.messages import Request, Sampling
from support import models
from support.executors import joined, logits_of, run_engine
from support.models import FLOAT32_OPENVINO, TOKENS
from support.servers import flags_of

SLOW = "gemma", "glm", "gpt_neo", "opt", "gptj", "mistral", "qwen2", "qwen3", "phi3"
SLOW += models.SMOL, models.GPT2


@pytest.fixture
def exported(tiny, backend_for):
    backend_for(tiny(), **FLOAT32_OPENVINO)
    return backend_for(tiny(), load=False, **FLOAT32_OPENVINO)._runtime._find_ir()


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_logits_and_greedy_text_match_transformers(name, tiny, backend_for):
    is_tiny = name in models.TINY
    model, tokens = (tiny(name), TOKENS) if is_tiny else (name, models.prose_tokens(name, 70))
    got = logits_of(backend_for(model, **FLOAT32_OPENVINO).executor, tokens)
    assert models.relative_error(got, models.expected_logits(model, tokens)) < 1e-4

    engine = backend_for(model, load=False, **FLOAT32_OPENVINO).start()
    deltas, _ = run_engine(engine, [(0, Request(0, tokens, Sampling(12, temperature=0)))])
    expected = models.reference_model(model).generate(
        torch.tensor([tokens]),
        attention_mask=torch.ones(1, len(tokens)),
        max_new_tokens=12,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    assert joined(deltas[0]) == expected[0, len(tokens) :].tolist()


@pytest.mark.slow
def test_experts_sliced_from_a_bfloat16_tensor_keep_their_weights(
    tmp_path, backend_for, monkeypatch
):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
    experts = {"num_experts": 4, "num_experts_per_tok": 2}
    monkeypatch.setitem(models.TINY, "afmoe", ("afmoe", sizes | experts))
    model = models.build("afmoe")
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    executor = backend_for(models.save(model.bfloat16(), tmp_path), **FLOAT32_OPENVINO).executor
    assert models.relative_error(logits_of(executor, TOKENS), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "low", "high"), [("int8", 1e-3, 0.05), ("int4", 0.05, 0.5)])
def test_weights_are_compressed_when_asked(weights, low, high, tiny, backend_for):
    loaded = backend_for(tiny(), weights=weights, **FLOAT32_OPENVINO)
    error = models.relative_error(
        logits_of(loaded.executor, TOKENS), models.expected_logits(tiny(), TOKENS)
    )
    assert low < error < high
    assert loaded.weight_bytes < backend_for(tiny(), **FLOAT32_OPENVINO).weight_bytes / 3


@pytest.mark.slow
def test_large_models_are_not_compressed_unasked(tmp_path, backend_for, monkeypatch):
    monkeypatch.setattr("optimum.exporters.openvino.__main__._MAX_UNCOMPRESSED_SIZE", 1)
    got = logits_of(
        backend_for(models.save("llama", tmp_path), **FLOAT32_OPENVINO).executor, TOKENS
    )
    assert models.relative_error(got, models.expected_logits(tmp_path, TOKENS)) < 1e-4


def test_a_u8_cache_is_smaller_and_close(tiny, backend_for):
    small, exact = (
        backend_for(tiny(), **FLOAT32_OPENVINO | {"kv_cache_dtype": c}) for c in ("u8", "f32")
    )
    assert small.token_bytes < exact.token_bytes / 3
    assert (
        0 < models.relative_error(*(logits_of(x.executor, TOKENS) for x in (small, exact))) < 0.03
    )


def test_a_folder_of_ir_is_served_as_it_is(exported, tiny, tmp_path, backend_for):
    shutil.copytree(
        tiny(), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    for file in exported, exported.with_suffix(".bin"):
        shutil.copy(file, tmp_path)
    settings = FLOAT32_OPENVINO | {"backend": "auto"}
    (backend := backend_for(tmp_path, load=False, **settings)).load()
    with (weights := tmp_path / "openvino_model.bin").open("r+b") as file:
        file.seek(weights.stat().st_size // 2)
        file.write(bytes(50_000))
    got = logits_of(backend.load().executor, TOKENS)  # as after a restart of the worker
    np.testing.assert_allclose(got, models.expected_logits(tiny(), TOKENS), atol=1e-3)
    assert not np.allclose(logits_of(backend_for(tmp_path, **settings).executor, TOKENS), got)
    with pytest.raises(OctavoError, match="served as it is"):
        backend_for(tmp_path, weights="int8")


@pytest.mark.slow
def test_longrope_factors_follow_the_context_and_not_the_neighbours(tmp_path, backend_for):
    factors = {"short": np.linspace(1, 1.5, 16).tolist(), "long": np.linspace(1, 9, 16).tolist()}

    def build(short, long):
        rope = {"rope_type": "longrope", "rope_theta": 1e4}
        rope |= {"short_factor": factors[short], "long_factor": factors[long]}
        return models.build(
            "phi3",
            hidden_size=128,
            sliding_window=None,
            original_max_position_embeddings=64,
            rope_parameters=rope,
        )

    models.save(build("short", "long"), tmp_path)
    prompt = TOKENS[:20]
    short, neighbour = Chunk(prompt, 0, [0], range(20)), Chunk(TOKENS, 0, [1, 2, 3, 4, 5], range(0))
    for context, kind, steps in [
        (64, "short", [[short]]),
        (65, "long", [[short]]),
        (None, "long", [[short], [short, neighbour]]),
    ]:
        expected = build(kind, kind)(torch.tensor([prompt])).logits[0].numpy()
        executor = backend_for(tmp_path, max_model_len=context, **FLOAT32_OPENVINO).executor
        for chunks in steps:
            got = executor.forward(Batch.of(chunks, executor.block_tokens))
            assert models.relative_error(got, expected) < 1e-4


@pytest.mark.slow
def test_a_step_that_runs_out_of_memory_gives_an_error_and_no_text(serve, backend_for):
    backend_for(models.SMOL, **FLOAT32_OPENVINO).executor.shutdown()
    # It is on one thread that OpenVINO can hide a failure.
    server = serve(*flags_of(FLOAT32_OPENVINO), "--threads=1", model=models.SMOL)
    body = {"prompt": models.prose_tokens(models.SMOL, 400), "max_tokens": 8}
    worker = server.worker
    worker.rlimit(resource.RLIMIT_DATA, (worker.memory_info().data + 2**20, resource.RLIM_INFINITY))
    failed = server.complete(**body)
    assert failed.status_code == 503, failed.text
    assert "alloc" in server.log
    again, fresh = (server.wait_ready().complete(**body, cache_salt=s).json() for s in ("", "new"))
    assert again["choices"] == fresh["choices"]


def quantized(method, **fields):
    return {"quantization_config": {"quant_method": method, "bits": 4, "group_size": 32} | fields}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bitnet"}, "another version of transformers for bitnet.*--backend vllm"),
        ({"model_type": "diffllama"}, "does not know the model type diffllama"),
        ({"model_type": "gemma3"}, "exports gemma3 only for .*image-text-to-text"),
        ({"model_type": "gemma4_text"}, "lists gemma4_text, but fails in tracing"),
        (quantized("awq"), "cannot load its awq weights here"),
        (quantized("gptq"), "cannot load its gptq weights here"),
        (quantized("homemade"), "does not know its quantization, homemade"),
        ({"model_type": "mpt"}, "would drop its ALiBi"),
        ({"model_type": "falcon", "alibi": True, "head_dim": None}, "would drop its ALiBi"),
        (
            {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
            "not all of its layers",
        ),
    ],
)
def test_what_would_fail_is_refused_with_no_weights(changes, cause, tiny, tmp_path, backend_for):
    ignored = shutil.ignore_patterns("*.safetensors")
    config = shutil.copytree(tiny(), tmp_path / "light", ignore=ignored) / "config.json"
    fields = json.loads(config.read_text()) | changes
    config.write_text(json.dumps({name: x for name, x in fields.items() if x is not None}))
    with pytest.raises(OctavoError, match=cause):
        backend_for(config.parent, load=False, backend="openvino")


def test_attention_that_is_not_converted_is_refused(exported, monkeypatch):
    monkeypatch.setattr(graph, "paged_attention_transformation", lambda model: None)
    with pytest.raises(OctavoError, match="this llama model: only 0 of its 2 layers"):
        graph.make_paged(
            ov.Core().read_model(exported), {"model_type": "llama", "num_hidden_layers": 2}
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, "Choose from: auto, u8, f16, bf16, f32"),
        ({"openvino_device": "TPU"}, "TPU is not here. Present: CPU"),
        ({"openvino_properties": {"SPEED": 11}}, "cannot set SPEED on CPU. Use one of"),
        ({"openvino_properties": {"KV_CACHE_PRECISION": "u8"}}, "Use --kv-cache-dtype"),
        ({"openvino_properties": {"PERFORMANCE_HINT": "WARP"}}, "refuses PERFORMANCE_HINT=WARP"),
        (
            {"backend": "cpu", "openvino_device": "GPU"},
            "--openvino-device needs --backend openvino",
        ),
    ],
)
def test_wrong_settings_are_named(settings, message, tiny, backend_for):
    with pytest.raises(OctavoError, match=message):
        backend_for(tiny(), load=False, **{"backend": "openvino"} | settings)


def test_without_the_extra_the_error_has_the_install_command(tiny, cache_dir):
    script = (
        "import sys; sys.modules['openvino'] = None; from octavo.cli.commands import main; main()"
    )
    command = [sys.executable, "-c", script, "check", tiny("opt"), f"--cache-dir={cache_dir}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert 'pip install ".[openvino]"' in done.stderr


def test_usage_reporting_is_stubbed_out():
    script = (
        "import octavo.backends.openvino.export, nncf.telemetry.wrapper as w;"
        "import openvino.tools.ovc.telemetry_utils as u;"
        "print(u.tm.__name__, isinstance(w.telemetry, w.NNCFTelemetryStub))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert printed.split()[-2:] == ["openvino.tools.ovc.telemetry_stub", "True"]
