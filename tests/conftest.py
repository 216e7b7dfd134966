import functools
import os
import pkgutil
import shutil

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

import octavo.backends.openvino  # noqa: F401  (turns usage reports off before anything imports OpenVINO)
from octavo.backends.choice import choose_backend
from octavo.models import store
from octavo.settings import Settings
from support import models, servers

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
    yield (folder := tmp_path_factory.mktemp("cache"))
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random checkpoint, by its name in `models.TINY`."""
    return functools.cache(lambda name="llama": models.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def backend_for(cache_dir):
    """Builds cache entries in this process, which saves importing the libraries for each."""

    def build_here(draft, lock, job):
        _, builder, _, arguments = job
        pkgutil.resolve_name(builder)(draft, *arguments)

    def make(model, load=True, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(store, "_build", build_here)
            settings = {"cache_dir": cache_dir, "max_num_seqs": 8} | settings
            backend = choose_backend(Settings(model=str(model), **settings))
            return backend.load() if load else backend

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
    scope="session", params=["cpu", "openvino", pytest.param("vllm", marks=pytest.mark.vllm)]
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
