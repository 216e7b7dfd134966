"""Commands as people type or paste them, up to the settings that they amount to."""

import re
import shlex
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

from octavo.backends.cpu.backend import CpuBackend
from octavo.backends.openvino.backend import OpenVinoBackend
from octavo.cli import commands
from octavo.config.foreign_flags import FOREIGN
from octavo.diagnostics.errors import OctavoError
from octavo.gateway import server

DOCS = Path(__file__).parents[1] / "docs"
STACK = """\
threads: 2
max_model_len: 4096
models:
  - model: a/chat
    served_model_name: [chat, 3.10]
    revision: 012345

  - model: a/embedder
    backend: openvino
    threads: 1
  - a/reranker
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """The settings that the server would get for each model, or else what is printed."""
    served = []
    monkeypatch.setattr(server, "serve", served.append)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(commands.log, "error", lambda _, error: print(error))
    monkeypatch.setattr(commands, "configure_logging", lambda *_: None)

    def run(line, config=None, **environment):
        if config:
            content = config if isinstance(config, bytes) else config.encode()
            (path := tmp_path / "octavo.yaml").write_bytes(content)
            environment["OCTAVO_CONFIG"] = str(path)
        result = CliRunner().invoke(
            commands.serve, shlex.split(line), env=environment, catch_exceptions=False
        )
        return served.pop() if served else result.output

    return run


def given(models):
    return [settings.model_dump(exclude_unset=True) for settings in models]


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        (
            "m --enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes "
            "--dtype auto --trust-remote-code --disable-log-requests -pp 1 --swap-space=0",
            {},
        ),
        ("--model m --max_model_len 4k", {"max_model_len": 4000}),
        ("--max-model-len=4K m", {"max_model_len": 4096}),
        ("m --max-model-len -1", {"max_model_len": None}),
        ("m --max-num-batched-tokens 25.6k", {"max_num_batched_tokens": 25600}),
        ("m --kv-cache-memory-bytes 1G", {"kv_cache_size": 2**30}),
        ("m -tp 2 --enforce-eager", {"tensor_parallel_size": 2, "enforce_eager": True}),
        ("m --served-model-name a b --port 1", {"served_model_name": ["a", "b"], "port": 1}),
        ("--served-model-name a b --model m", {"served_model_name": ["a", "b"]}),
        ("--served-model-name a,b m", {"served_model_name": ["a,b"]}),
        ("""m --allowed-origins '["*"]'""", {"allowed_origins": ["*"]}),
        ("--revision --jinja -- m", {"revision": "--jinja"}),
        (
            "-hf m -c 8192 -t -1 -np 4 -ngl 0 -fa --jinja -a a,b",
            {"max_model_len": 8192, "max_num_seqs": 4, "served_model_name": ["a", "b"]},
        ),
    ],
)
def test_a_pasted_command_keeps_its_meaning(serve, line, settings):
    assert given(serve(line)) == [{"model": "m"} | settings]


def test_vllms_file_and_variable_are_read(serve):
    config = "model: m\nenable-prefix-caching: true\ndtype: auto\nmax-model-len: 4k"
    expected = {"model": "m", "max_model_len": 4000, "kv_cache_size": 3 << 30}
    assert given(serve("", config, VLLM_CPU_KVCACHE_SPACE="3")) == [expected]
    assert serve("m --kv-cache-size 9", VLLM_CPU_KVCACHE_SPACE="3")[0].kv_cache_size == 9
    assert "VLLM_CPU_KVCACHE_SPACE: " in serve("m", VLLM_CPU_KVCACHE_SPACE="lots")
    assert "is vLLM's. Drop it: this is always on" in serve("m", "enable_prefix_caching: false")


def test_what_cannot_be_done_is_reported_together(serve):
    text = serve(
        "m --dtype bfloat16 --lora-modules a=b c=d --no-enable-prefix-caching --cache-ram 9 "
        "--hf-token hush -ctk q8_0 --thraeds 2 --port x --gpu-memory-utilization 0.9"
    )
    heading, *lines = map(str.strip, text.splitlines())
    assert heading == "9 settings cannot be used:"
    assert "--cache-ram is not a setting." in lines  # and not a slip for --cache-dir
    assert "--thraeds is not a setting. Did you mean --threads?" in lines
    assert "-ctk is llama-server's. Use --kv-cache-dtype" in text
    assert "hush" not in text


def test_a_second_api_key_is_not_taken_for_a_model(serve):
    text = serve("m --api-key one hush")
    assert "extra word after --api-key" in text
    assert "hush" not in text


def test_a_back_end_refuses_all_at_once_but_not_one_card(backend_for, tiny):
    backend_for(tiny(), load=False, tensor_parallel_size=1, enforce_eager=True)
    with pytest.raises(OctavoError, match=r"(?s)Use --kv-cache-size.*--tensor-parallel-size needs"):
        backend_for(tiny(), load=False, tensor_parallel_size=2, gpu_memory_utilization=0.5)


def test_every_foreign_flag_is_in_the_manual():
    pages = {"vLLM": "from-vllm.md", "llama-server": "from-llama-cpp.md"}
    manual = {name: (DOCS / page).read_text() for name, page in pages.items()}
    missing = [
        name for name, flag in FOREIGN.items() if not re.search(f"`{name}[` ]", manual[flag.server])
    ]
    assert not missing


def test_help_lists_every_format_and_keeps_gaudi_apart(serve):
    usual, _, gaudi = serve("--help").partition("\nGaudi:\n")
    for flag, kind in ("weights", "weight_formats"), ("kv-cache-dtype", "cache_formats"):
        listed = re.search(rf"--{flag} \[(\S+)\]", usual)[1].split("|")
        assert set(listed) == {"auto", *getattr(CpuBackend, kind), *getattr(OpenVinoBackend, kind)}
    assert "--backend [auto|cpu|openvino|hpu|vllm]" in usual
    assert ("--quant-config" in usual, "--quant-config" in gaudi) == (False, True)


@pytest.mark.parametrize(
    "content",
    [STACK.encode(), STACK.replace("\n", "\r\n").encode("utf-8-sig"), STACK.encode("utf-16")],
)
def test_each_model_has_its_entry_over_the_shared_settings(serve, content):
    shared = {"max_model_len": 4096, "threads": 3}
    names = {"served_model_name": ["chat", "3.10"], "revision": "012345"}
    assert given(serve("--threads 3", content)) == [
        shared | {"model": "a/chat"} | names,
        shared | {"model": "a/embedder", "backend": "openvino", "threads": 1},
        shared | {"model": "a/reranker"},
    ]


def test_the_command_and_the_environment_choose_among_the_files_models(serve):
    chat, _, reranker = given(serve("", STACK))
    assert given(serve("chat a/reranker", STACK)) == [chat, reranker]
    assert given(serve("", STACK, OCTAVO_MODELS="a/chat,a/reranker")) == [chat, reranker]
    assert [settings.model for settings in serve("", STACK, OCTAVO_MODEL="a,b")] == ["a,b"]


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        ("a b --revision v2", None, "--revision is for one model"),
        ("a b a", None, "Models 1 and 3 have the same name"),
        ("", "model: a\nmodels: [b]", "'model' in .* cannot go with 'models' in"),
        ("", "models: {a: {threads: 1}}", "must be a list"),
        ("", "models: []", "must be a list"),
        ("", "models: [a, {threads: 1}]", "no `model` in entry 2"),
        ("", "models:\n- a\n-\n", "entry 2 of .*string"),
        ("", "models: [{model: a, api_key: hush}]", "'api_key' in entry 1 .* whole server"),
        ("", "models: [a, {model: b, threads: 0}]", "'threads' in entry 2 .* greater than 0"),
    ],
)
def test_mistakes_in_a_list_are_named(serve, line, config, message):
    assert re.search(message, text := serve(line, config))
    assert "hush" not in text
