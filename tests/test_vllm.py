"""The adapter on a real vLLM. The HTTP contract runs on it too, through the `live` fixture."""

import ast
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import octavo.backends.vllm
from octavo.backends import choice
from octavo.backends.hpu import arguments
from octavo.config.foreign_flags import FOREIGN
from octavo.config.host import Host
from octavo.diagnostics.errors import OctavoError
from octavo.models.source import Source
from support import models
from support.servers import FAULTS, VLLM_VENV, flags_of, is_gone, wait_for

ADAPTER = Path(octavo.backends.vllm.__file__).parent
PAIRED = VLLM_VENV / "paired"  # the source of the vLLM that Gaudi's plugin pairs with
SHUT_DOWN_ONCE = ["load on cpu", "shutdown began", "shutdown finished"]


def on_vllm(**arguments):
    return flags_of(models.ON_VLLM | {"vllm_args": models.ON_VLLM["vllm_args"] | arguments})


@pytest.mark.vllm
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "lost"])
def test_a_slow_shutdown_finishes_once_when_the_gateway_ends(serve, tmp_path, number):
    notes = tmp_path / "notes"
    server = serve(
        *on_vllm(worker_cls="slow_worker.SlowWorker", scheduler_cls="slow_worker.DeafScheduler"),
        "--weights-load-device=cpu",
        model=models.SMOL,
        environment={"PYTHONPATH": str(FAULTS), "WORKER_NOTES": str(notes)},
    )
    processes = [server.worker, *server.worker.children(recursive=True)]
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in processes
        for connection in process.net_connections("tcp")
        if connection.status == "LISTEN"
    }
    assert listening <= {"127.0.0.1", "::1"}
    assert server.complete().status_code == 200
    server.wait_running(0)
    os.killpg(server.process.pid, number)
    wait_for(lambda: all(map(is_gone, processes)), 60)
    assert notes.read_text().splitlines() == SHUT_DOWN_ONCE
    assert "Traceback" not in server.log
    assert server.process.wait(10) == (0 if number == signal.SIGTERM else -number)


@pytest.mark.vllm
def test_an_idle_engine_core_that_dies_takes_its_workers_along(serve):
    server = serve(*on_vllm(), model=models.SMOL)
    processes = [server.worker, *server.worker.children(recursive=True)]
    next(process for process in processes if "EngineCore" in process.cmdline()[0]).kill()
    wait_for(lambda: server.status() == 503)
    wait_for(lambda: all(map(is_gone, processes)))
    wait_for(lambda: "Restarting" in server.log)


ABORT_AT_ONCE = """
import dataclasses, json, sys
from octavo.backends.choice import choose_backend
from octavo.protocol.messages import Request, Sampling
from octavo.config.settings import Settings

backend = choose_backend(Settings(**json.loads(sys.argv[1])))
backend.host = dataclasses.replace(backend.host, memory_bytes=3 << 30, numa_nodes=1)
engine = backend.start()
try:
    print("Context:", engine.capacity.max_model_len)
    engine.add(Request(0, [1], Sampling(5)))
    engine.abort(0)
    assert engine.step() is not None
    assert not engine.has_work()
finally:
    engine.shutdown()
"""


@pytest.mark.vllm
def test_a_default_context_fits_the_cache_and_an_unheard_abort_is_reported(cache_dir):
    """The gateway would take silence after an abort for a stall, and kill the worker."""
    settings = models.ON_VLLM | {"model": models.SMOL, "cache_dir": str(cache_dir)}
    del settings["kv_cache_size"]
    command = [VLLM_VENV / "bin/python", "-c", ABORT_AT_ONCE, json.dumps(settings)]
    printed = subprocess.check_output(command, env=os.environ | {"VLLM_NO_USAGE_STATS": "1"})
    assert 2000 < int(re.search(rb"Context: (\d+)", printed)[1]) < 8192  # the model's own


@pytest.mark.vllm
def test_a_misspelled_engine_argument_is_named(serve):
    server = serve(*on_vllm(enforce_eagre=True), model=models.SMOL, wait=False)
    assert server.process.wait(120) == 1
    assert "no engine argument enforce_eagre. Did you mean enforce_eager?" in server.log
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "int8"}, "Drop --weights"),
        ({"threads": 2}, "--threads needs --backend cpu or openvino"),
        ({"gaudi_skip_warmup": True}, "--gaudi-skip-warmup needs --backend hpu"),
        ({"max_model_len": 10**6}, "past the model's context"),
        ({"vllm_args": {"--max-num-seqs": 2}}, "Use --max-num-seqs"),
        ({"gpu_memory_utilization": 1, "vllm_args": {"gpu_memory_utilization": 0.5}}, "Drop one"),
        ({"vllm_args": {"pipeline_parallel_size": "two"}}, "must be a whole number"),
        ({"vllm_args": {"trust_remote_code": True}}, "cannot set trust_remote_code"),
    ],
)
def test_settings_are_checked_without_vllm(backend_for, tiny, settings, message):
    with pytest.raises(OctavoError, match=message):
        backend_for(tiny(), load=False, backend="vllm", **settings)


def test_a_share_of_the_cards_memory_is_only_for_vllm(backend_for, tiny):
    with pytest.raises(OctavoError, match=r"hpu or vllm, not cpu.* Use --kv-cache-size"):
        backend_for(tiny(), load=False, gpu_memory_utilization=0.5)


def test_the_default_cache_on_a_cpu_leaves_half_of_the_memory(backend_for, tiny, monkeypatch):
    def cache_gib(memory_gib, weights_gib, nodes=1, **settings):
        host = Host(2, "", memory_gib << 30, "the container's memory limit", nodes)
        monkeypatch.setattr(choice, "inspect_host", lambda **_: host)
        monkeypatch.setattr(Source, "weight_bytes", lambda _: weights_gib << 30)
        defaults = backend_for(tiny(), load=False, backend="vllm", **settings).defaults_on_a_cpu()
        return round(defaults["kv_cache_memory_bytes"] / 2**30, 1) if defaults else None

    assert cache_gib(20, 8) == cache_gib(20, 4, vllm_args={"dtype": "float32"}) == 4
    assert cache_gib(40, 8, nodes=2) == cache_gib(40, 16, tensor_parallel_size=2) == 4
    assert cache_gib(20, 8, gpu_memory_utilization=0.9) is None
    assert cache_gib(20, 8, kv_cache_size="9GiB") is None
    with pytest.raises(OctavoError, match=r"Too little memory: 9.0 GiB .* 8.0 GiB of weights"):
        cache_gib(9, 8)


def test_a_missing_vllm_is_named(backend_for, tiny):
    with pytest.raises(OctavoError, match="needs vLLM, which is not installed"):
        backend_for(tiny(), load=False, backend="vllm").start()


def type_errors(adapter, scratch):
    """What mypy finds in the adapter when it reads the paired vLLM's real definitions."""
    imported = re.findall(r"^from (vllm\S*) import", "".join(map(Path.read_text, adapter)), re.M)
    behind = (
        "vllm.config.*",
        "vllm.inputs.*",
        "vllm.engine.protocol",
        "vllm.v1.spec_decode.metrics",
    )
    behind += ("vllm.v1.sample.logits_processor.*",)
    behind += "msgspec.*", "pydantic.*", "vllm.v1.serial_utils"  # its classes build on these
    config = scratch / "mypy.ini"
    config.write_text(
        f"[mypy]\nmypy_path = {PAIRED}\ncache_dir = {scratch}/cache\n"
        "follow_imports = skip\nignore_missing_imports = True\n"
        f"[mypy-{','.join({*imported, *behind})}]\n"
        "follow_imports = silent\nignore_missing_imports = False\n"
    )
    command = [sys.executable, "-m", "mypy", f"--config-file={config}", *adapter]
    done = subprocess.run(command, capture_output=True, text=True, cwd=scratch)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return [line for line in done.stdout.splitlines() if ": error:" in line]


@pytest.mark.vllm
def test_the_calls_fit_the_paired_vllm(tmp_path):
    adapter = [
        Path(shutil.copy(ADAPTER / name, tmp_path))
        for name in ("engine.py", "grammars.py", "translate.py", "../hpu/sampling.py")
    ]
    assert type_errors(adapter, tmp_path) == []
    # The check sees into each of vLLM's classes.
    used = "disable_log_stats=", "min_p=", "cache_salt=", ".num_cached_tokens", ".kv_cache_usage"
    used += (
        ".num_gpu_blocks",
        ".load_config",
        ".num_accepted_tokens",
        ".dead_error",
        "timeout=timeout_s",
        ".abort_requests_async",
        ".update_state",
        ".generators",
    )
    for path, text in itertools.product(adapter, used):
        path.write_text(path.read_text().replace(text, re.sub(r"\w+", r"\g<0>X", text, count=1)))
    assert len(type_errors(adapter, tmp_path)) == len(used)


@pytest.mark.vllm
def test_the_arguments_and_variables_exist_in_the_paired_vllm(backend_for, tiny):
    backend = backend_for(
        tiny(),
        load=False,
        backend="vllm",
        kv_cache_size="1GiB",
        gpu_memory_utilization=0.5,
        max_model_len=64,
        max_num_batched_tokens=64,
    )
    declared = {
        node.target.id
        for name in ("engine/arg_utils.py", "envs.py")
        for node in ast.walk(ast.parse((PAIRED / "vllm" / name).read_text()))
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)
    }
    variables = [name for name in backend.environment if name.startswith("VLLM_")]
    assert len(backend.arguments) == 7
    passed_on = [
        name[2:].replace("-", "_")
        for name, flag in FOREIGN.items()
        if "--vllm-args" in flag.hint and name.startswith("--")
    ]
    on_gaudi = *arguments.DEFAULTS, *arguments.FIXED, *arguments.REFUSALS
    assert {*backend.arguments, *variables, *passed_on, *on_gaudi} <= declared
