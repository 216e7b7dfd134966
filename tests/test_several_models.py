"""Several models behind one address: names, queues, crashes and the one memory budget."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.backends.budget import divide
from octavo.backends.plan import MemoryNeeds
from octavo.cli.check import report
from octavo.config.host import Host
from octavo.config.loading import load_models
from octavo.diagnostics.errors import OctavoError
from support import servers
from support.servers import events_of, wait_for

LONG = {"max_tokens": 400, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def server(tiny, backend_for, cache_dir, tmp_path_factory):
    """Two names for one model, and a second with a queue of one."""
    folder = tmp_path_factory.mktemp("pair")
    backend_for(second := shutil.copytree(tiny(), folder / "second"))
    backend_for(tiny())
    (folder / "octavo.yaml").write_text(
        f"models:\n- {{model: {tiny()}, served_model_name: [first, alias]}}\n"
        f"- {{model: {second}, served_model_name: second, max_num_seqs: 1, max_queued_requests: 0,"
        " max_model_len: 500}"
    )
    faults = {"step_s": 0.005, "crash_token": 299}
    started = servers.Server(
        f"--config={folder / 'octavo.yaml'}", cache_dir, folder / "log", faults=faults
    )
    try:
        yield started.wait_ready()
    finally:
        started.close()


def health(server):
    response = server.http.get("/health")
    return response.status_code, response.json()


def test_a_request_reaches_the_model_that_it_names(server):
    cards = {card.id: card.max_model_len for card in server.openai.models.list()}
    assert cards == {"first": 512, "alias": 512, "second": 500}
    assert server.openai.models.retrieve("alias").id == "alias"
    for asked, answered in (None, "first"), ("alias", "first"), ("second", "second"):
        assert server.chat(model=asked, max_tokens=3, ignore_eos=True).json()["model"] == answered
    tokens = [
        server.metric("vllm:generation_tokens_total", model_name=name)
        for name in ("first", "second")
    ]
    assert tokens == [6, 3]
    assert server.http.get("/metrics").text.count("# TYPE vllm:generation_tokens_total") == 1
    assert server.http.get("/tokenizer_info?model=second").json()["model_max_length"] == 500
    missing = server.chat(model="third")
    assert missing.status_code == 404
    assert "'first', 'alias' and 'second' are" in missing.json()["error"]["message"]
    assert re.search(r'Back end: cpu.* model="second"', server.log)
    assert re.search(r'/v1/chat/completions model="second"', server.log)


def test_a_full_queue_is_one_models_own(server):
    with server.connect(model="second", **LONG):
        wait_for(lambda: server.metric("vllm:num_requests_running", model_name="second"))
        assert server.complete(model="second").status_code == 429
        assert server.complete(model="first", max_tokens=1).status_code == 200
    assert server.metric("octavo_rejections_total", model_name="second", reason="overloaded") == 1
    assert server.metric("octavo_rejections_total", model_name="first", reason="overloaded") == 0
    wait_for(lambda: not server.metric("vllm:num_requests_running", model_name="second"))


def test_one_workers_crash_leaves_the_others_stream_whole(server):
    body = {"model": "first", "prompt": "Once", **LONG}
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
        assert server.complete(model="second", prompt=[299]).status_code == 503
        states = {"first": "ready", "second": "restarting"}
        assert health(server) == (200, {"status": "degraded", "models": states})
        *chunks, done = events_of(stream)
    assert (chunks[-1]["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    wait_for(lambda: health(server)[1]["status"] == "ready", 120)
    assert server.complete(model="second", max_tokens=1).status_code == 200
    assert server.metric("octavo_worker_starts_total", model_name="first") == 1


@pytest.mark.slow
def test_a_model_that_keeps_crashing_does_not_end_the_server(server):
    while "times in a row" not in server.log:
        server.complete(model="second", prompt=[299])
        wait_for(lambda: health(server)[1]["status"] == "ready" or "in a row" in server.log, 120)
    assert server.complete(model="first", max_tokens=1).status_code == 200
    server.process.terminate()
    assert server.process.wait(30) == 0


def test_a_model_that_cannot_start_ends_the_server_by_name(serve, tiny, open_model):
    open_model(tiny())
    server = serve(model="--port=0", wait=False, environment={"OCTAVO_MODELS": f"{tiny()},./none"})
    assert server.process.wait(120) == 1
    assert "./none: ./none is not a folder" in server.log.splitlines()[-1]


sizes = st.integers(0, 1 << 36)


@given(st.lists(st.builds(MemoryNeeds, sizes, sizes, sizes, st.booleans()), min_size=2), sizes)
def test_shares_cover_each_need_and_stay_within_the_budget(needs, spare):
    host = Host(2, "", sum(need.total_bytes for need in needs) + spare, "", 1)
    shares = divide(host, dict(enumerate(needs)))
    assert all(share >= need.total_bytes for share, need in zip(shares, needs, strict=True))
    unused = host.memory_bytes - sum(shares)
    assert unused >= 0
    assert unused < len(needs) or not any(need.has_elastic_cache for need in needs)


def test_check_shows_the_budget_and_refuses_what_fits_only_alone(tiny, open_model, cache_dir):
    names = [str(tiny()), str(tiny("qwen3"))]
    for name in names:
        open_model(name)

    def check(models, budget, **flags):
        flags |= {"model": models, "memory_budget": budget, "cache_dir": cache_dir}
        return report(load_models(flags, {}, None))

    text = check(names, "1500MiB", max_model_len=4096)  # past both contexts
    assert text.startswith("Memory budget:   1.5 GiB (the memory budget), for 2 models")
    shares = [float(size) for size in re.findall(r"([\d.]+) MiB of the budget", text)]
    assert sum(shares) == pytest.approx(1500, abs=0.2)
    assert text.count("512 tokens (the model's context)") == 2
    assert "Cache memory" in check(names[:1], "1GiB")
    with pytest.raises(OctavoError, match=f"Too little memory: 1.0 GiB .* MiB for {names[1]}"):
        check(names, "1GiB")
