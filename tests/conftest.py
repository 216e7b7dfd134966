import contextlib
import functools
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

import octavo.backends.openvino  # noqa: F401  (turns usage reports off before anything imports OpenVINO)
from octavo.backends.choice import choose_backend
from octavo.config.settings import Settings
from octavo.engine.clock import StepClock
from octavo.engine.draft_model import DraftModel
from octavo.engine.engine import PagedEngine
from octavo.engine.grammar import GrammarCompiler
from octavo.engine.logits_row import LogitsRow
from octavo.engine.sampling_check import check_sampling
from octavo.models import description, store
from octavo.simd.kernel_cache import load_kernels
from support import builder, executors, models, servers

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """New for each run, unless $TEST_CACHE_DIR names a folder to keep."""
    kept = os.environ.get("TEST_CACHE_DIR")
    yield (folder := Path(kept) if kept else tmp_path_factory.mktemp("cache"))
    if not kept:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random checkpoint, by its name in `models.TINY`."""
    return functools.cache(lambda name="llama": models.save(name, tmp_path_factory.mktemp(name)))


@contextlib.contextmanager
def building_entries():
    """With the libraries that servers have."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_build", lambda draft, lock, job: builder.build(servers.PYTHON, job))
        patch.setattr(sys, "executable", servers.PYTHON)
        yield


@pytest.fixture(scope="session")
def open_model(cache_dir):
    def open_named(model):
        with building_entries():
            return description.open_model(Settings(model=str(model), cache_dir=cache_dir))

    return open_named


@pytest.fixture(scope="session")
def backend_for(cache_dir):
    def make(model, load=True, **settings):
        with building_entries():
            settings = {"cache_dir": cache_dir, "max_num_seqs": 8} | settings
            backend = choose_backend(Settings(model=str(model), **settings))
            return backend.load() if load else backend

    return make


@pytest.fixture(scope="session")
def make_row(cache_dir):
    return functools.partial(LogitsRow, kernels=load_kernels(cache_dir, [check_sampling]))


@pytest.fixture(scope="session")
def make_engine(tiny, backend_for, make_row):
    """On `cpu`. `drafter` is "lookup", or the family of a draft model.

    Beside its `blocks`, the cache has room for so many sequences' recurrent `states`.
    """

    @functools.cache
    def parts(family, weights, cache, threads, _role):
        options = {"weights": weights, "kv_cache_dtype": cache, "threads": threads}
        options["kv_cache_size"] = "32MiB"
        executor = backend_for(tiny(family), **options).executor
        tokenizer = backend_for(tiny(family), load=False).model.tokenizer_file
        return executor, GrammarCompiler(tokenizer, models.VOCAB, [models.EOS])

    def make(
        model=executors.USUAL, threads=2, blocks=200, budget=192, running=8, drafter=None, states=4
    ):
        executor, grammars = parts(*model, threads, "served")  # full of earlier tests' leavings
        executor.block_count = blocks + states * executor.recurrent.most_blocks
        draft = None
        if drafter not in (None, "lookup"):
            small, _ = parts(drafter, "bf16" if drafter == "llama" else "int8", "int8", 1, "draft")
            sizes = {"vocab_size": models.VOCAB - 3, "max_len": 512}
            small.block_count = min(blocks, 200) + states * small.recurrent.most_blocks
            draft = DraftModel(small, make_row(models.VOCAB), StepClock(128), **sizes)
        return PagedEngine(
            executor,
            grammars,
            make_row(models.VOCAB),
            StepClock(128),
            max_model_len=2048,
            max_running=running,
            step_tokens=budget,
            speculator=drafter and executors.EagerSpeculator(draft),
            message_ends=[models.EOS],
        )

    return make


@pytest.fixture
def serve(cache_dir, tiny, tmp_path):
    """Starts real servers, on the tiny model unless another is named."""
    started = []

    def start(*flags, model=None, wait=True, **options):
        log = tmp_path / f"server{len(started)}.log"
        started.append(servers.Server(model or tiny(), cache_dir, log, *flags, **options))
        return started[-1].wait_ready() if wait else started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture(
    scope="session",
    params=[
        "cpu",
        pytest.param("openvino", marks=pytest.mark.slow),
        pytest.param("vllm", marks=pytest.mark.vllm),
    ],
)
def live(request, cache_dir, backend_for, tmp_path_factory):
    """SmolLM2 on each back end. `cpu` has its defaults, and `openvino` computes in float32."""
    settings = {"openvino": models.FLOAT32_OPENVINO, "vllm": models.ON_VLLM}.get(request.param, {})
    if request.param != "vllm":
        backend_for(models.SMOL, **settings).executor.shutdown()
    flags = [*servers.flags_of(settings), "--max-num-batched-tokens=64"]
    server = servers.Server(models.SMOL, cache_dir, tmp_path_factory.mktemp("live") / "log", *flags)
    try:
        yield server.wait_ready()
    finally:
        server.close()
    assert "Traceback" not in server.log
