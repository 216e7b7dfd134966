"""Real processes under signals, faults and overload. Each accepted request ends exactly once."""

import json
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support import models
from support.servers import events_of, flags_of, is_gone, wait_for

SLOW = {"step_s": 0.02}
LONG = {"max_tokens": 490, "ignore_eos": True}
STEADY = "--speculation=none"


@pytest.fixture(params=[{}, models.FLOAT32_OPENVINO], ids=["cpu", "openvino"])
def each_backend(request, tiny, backend_for):
    backend_for(tiny(), **request.param)
    return [*flags_of(request.param), STEADY]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def start_two(server, pool, **body):
    replies = [
        pool.submit(server.complete, **LONG | body, stream=stream) for stream in (False, True)
    ]
    server.wait_running(2)
    return replies


def assert_both_failed(replies, code):
    plain, streamed = (reply.result() for reply in replies)
    assert (plain.status_code, plain.json()["error"]["code"]) == (503, code)
    assert events_of(streamed)[-1]["error"]["code"] == code


def assert_clean_exit(server, processes):
    assert server.process.wait(20) == 0
    assert server.log.count("FAULT shutdown") == 1
    assert all(map(is_gone, processes))
    assert "Traceback" not in server.log


def test_sigterm_drains(serve, each_backend, pool):
    server = serve(*each_backend, faults=SLOW | {"child": True, "shutdown_s": 0.5})
    processes = [server.worker, *server.worker.children()]
    plain, streamed = start_two(server, pool, max_tokens=80)
    for process in server.process, server.worker:  # as a service manager sends it
        process.terminate()
    wait_for(lambda: server.status() == 503)
    assert (server.complete().status_code, server.status("/livez")) == (503, 200)
    assert plain.result().json()["usage"]["completion_tokens"] == 80
    assert events_of(streamed.result())[-1] == "[DONE]"
    assert_clean_exit(server, processes)


@pytest.mark.parametrize(
    ("timeout", "signals"), [(0.3, 1), (60, 2)], ids=["deadline", "second Ctrl-C"]
)
def test_what_cannot_drain_ends_with_an_error(serve, pool, timeout, signals):
    server = serve(f"--drain-timeout={timeout}", STEADY, faults=SLOW)
    worker, replies = server.worker, start_two(server, pool)
    for _ in range(signals):
        os.killpg(server.process.pid, signal.SIGINT)
        time.sleep(0.1)
    assert_both_failed(replies, "draining")
    assert_clean_exit(server, [worker])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_loading_leaves_nothing(serve, number):
    server = serve(faults={"load_s": 100, "child": True}, wait=False)
    wait_for(lambda: "FAULT loading" in server.log)
    assert (server.status(), server.status("/livez"), server.complete().status_code) == (
        503,
        200,
        503,
    )
    processes = [server.worker, *server.worker.children()]
    server.process.send_signal(number)
    assert server.process.wait(10) == (0 if number == signal.SIGTERM else -number)
    wait_for(lambda: all(map(is_gone, processes)), 5)


@pytest.mark.slow
def test_a_stop_during_conversion_leaves_a_cache_that_works(serve, tiny, tmp_path, cache_dir):
    model = shutil.copytree(tiny(), tmp_path / "interrupted")
    server = serve(model=model, wait=False)
    wait_for(lambda: list(cache_dir.glob("models/interrupted-cpu-*.partial")), 60)
    builders = wait_for(server.worker.children)
    server.process.terminate()
    assert server.process.wait(10) == 0
    assert all(map(is_gone, builders))
    assert serve(model=model).complete().status_code == 200


def test_the_worker_follows_a_killed_gateway(serve, each_backend):
    server = serve(*each_backend, faults={"child": True})
    processes = [server.worker, *server.worker.children()]
    server.process.kill()
    wait_for(lambda: all(map(is_gone, processes)))
    assert server.log.count("FAULT shutdown") == 1


def test_a_killed_worker_fails_its_requests_and_is_replaced(serve, each_backend, pool):
    server = serve(*each_backend, faults=SLOW | {"child": True})
    before = server.complete().json()["choices"]
    worker, (child,), replies = server.worker, server.worker.children(), start_two(server, pool)
    worker.kill()
    assert_both_failed(replies, "worker_failed")
    assert (server.status(), server.status("/livez")) == (503, 200)
    wait_for(lambda: is_gone(worker) and server.worker)
    assert is_gone(child)
    assert server.wait_ready().complete().json()["choices"] == before
    assert server.metric("octavo_worker_starts_total") == 2


def test_the_client_library_raises_for_a_cut_stream(serve):
    server = serve(faults=SLOW)
    for create, body in [
        (server.openai.completions.create, {"prompt": "a", "max_tokens": 400}),
        (server.openai.responses.create, {"input": "a"}),
    ]:
        server.wait_ready()
        stream = create(model=server.name, stream=True, extra_body={"ignore_eos": True}, **body)
        server.worker.kill()
        with pytest.raises(openai.APIError, match="worker failed"):
            list(stream)


def test_non_finite_logits_fail_that_request_alone(serve, each_backend):
    server, prefix = serve(*each_backend, faults=SLOW | {"nan_token": 299}), models.TOKENS[:70]
    with server.connect(**LONG, logit_bias={"299": -100}):
        server.wait_running(1)
        failed = server.complete(prompt=[*prefix, 299])
        assert (failed.status_code, failed.json()["error"]["code"]) == (500, "generation_failed")
        usage = server.complete(prompt=[*prefix, 5], max_tokens=1).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.metric("vllm:num_requests_running") == 1


@pytest.mark.slow
def test_a_crash_loop_exits_with_an_error(serve):
    server = serve(faults={"crash_token": 299})
    for _ in range(5):
        assert server.wait_ready().complete(prompt=[299]).status_code == 503
    assert server.process.wait(10) == 1
    assert "failed 5 times in a row" in server.log


@pytest.mark.slow
def test_a_hung_worker_is_replaced_but_a_slow_prefill_is_not(serve):
    server = serve("--stall-timeout=1", "--max-num-batched-tokens=4", faults=SLOW | {"load_s": 1.5})
    assert server.complete(prompt=[5] * 400).status_code == 200  # two seconds without a token
    worker = server.worker
    worker.suspend()
    while server.status() == 200:  # impatient clients must not keep resetting the clock
        with server.connect():
            time.sleep(0.3)
    assert server.wait_ready().complete().status_code == 200
    assert is_gone(worker)


@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_a_hung_worker(serve):
    server = serve()
    (worker := server.worker).suspend()
    for _ in range(2):
        server.process.terminate()
        time.sleep(0.5)
    assert server.process.wait(10) == 0
    assert is_gone(worker)


def test_overload_gets_a_429_and_a_closed_stream_frees_its_place(serve):
    server = serve("--max-num-seqs=1", "--max-queued-requests=2", STEADY, faults=SLOW)
    with server.connect(**LONG, n=2, stream=True):
        wait_for(lambda: server.metric("vllm:num_requests_waiting") == 1)
        refused = server.complete(prompt=["a", "b"])
        assert refused.status_code == 429
        assert f"again in {refused.headers['retry-after']} s" in refused.json()["error"]["message"]
        assert server.metric("octavo_rejections_total", reason="overloaded") == 1
    server.wait_running(0)
    assert server.complete(prompt=["a", "b", "c"], max_tokens=1).status_code == 200
    assert server.metric("vllm:generation_tokens_total") < 490


def test_a_client_that_does_not_read_delays_no_one_and_loses_nothing(serve):
    server = serve("--max-num-seqs=16", "--max-queued-requests=0")
    with server.connect(receive_buffer=1024, **LONG, n=16, logprobs=20, stream=True) as stalled:
        wait_for(
            lambda: server.metric("vllm:request_success_total", finished_reason="length") == 16, 60
        )
        assert server.complete(n=16).status_code == 200
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        *lines, done = [line[6:] for line in stalled.makefile("rb") if line.startswith(b"data: ")]
    assert (
        sum(len(json.loads(line)["choices"][0]["logprobs"]["tokens"]) for line in lines) == 16 * 490
    )
    assert done.strip() == b"[DONE]"


def test_preemption_over_http(serve, each_backend):
    server = serve(
        *each_backend,
        "--kv-cache-size=300KiB",
        "--max-model-len=128",
        "--max-num-batched-tokens=16",
    )
    prompts = [[*models.TOKENS[:40], n] for n in range(10)]
    body = {"max_tokens": 80, "ignore_eos": True}
    together = [
        choice["text"] for choice in server.complete(prompt=prompts, **body).json()["choices"]
    ]
    assert server.metric("vllm:num_preemptions_total") > 0
    assert together == [
        server.complete(prompt=p, **body).json()["choices"][0]["text"] for p in prompts
    ]


def test_the_role_is_not_sent_before_the_first_token(serve):
    """Benchmarks would take it for the first token."""
    server, messages = serve(faults={"step_s": 0.5}), [{"role": "user", "content": "a"}]
    stream = server.openai.chat.completions.create(
        model=server.name, messages=messages, stream=True
    )
    assert next(stream).choices[0].delta.role == "assistant"
    assert server.metric("vllm:generation_tokens_total") > 0


@pytest.mark.slow
def test_unseeded_replies_differ_across_restarts(serve):
    first, second = (
        serve().complete(temperature=1, ignore_eos=True).json()["choices"] for _ in range(2)
    )
    assert first != second
