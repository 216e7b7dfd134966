"""Two real replicas behind vllm-router, started by deploy/router.sh."""

import collections
import itertools
import random
import re
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import programs
import pytest

from support.servers import events_of, wait_for

KEY = "shared-key"
CLIENTS = 8
REPLY_TOKENS = 24
PATHS = "/v1/completions", "/v1/chat/completions"


@pytest.fixture
def start_replica(serve):
    # Slow steps, so that a signal finds replies half done.
    flags = "--threads=1", "--served-model-name=tiny", f"--api-key={KEY}", "--speculation=none"
    return lambda **options: serve(*flags, faults={"step_s": 0.01}, **options)


@pytest.fixture
def replicas(start_replica):
    return [start_replica(), start_replica()]


@pytest.fixture
def router(replicas, tmp_path):
    urls, headers = [replica.url for replica in replicas], {"Authorization": f"Bearer {KEY}"}
    with programs.router(tmp_path / "router.log", "--worker-urls", *urls, headers=headers) as http:
        yield http


def text_of(seed, length):
    return "".join(random.Random(seed).choices(string.ascii_letters, k=length))


def body_for(path, text, **fields):
    body = {"model": "tiny", "temperature": 0, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    prompt = (
        {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    )
    return body | prompt | fields


def finished(replica):
    return replica.metric("vllm:request_success_total", finished_reason="length")


def ask(router, path, text, stream):
    """The status, and the number of tokens in a reply that reached its end."""
    extra = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    response = router.post(path, json=body_for(path, text, **extra))
    if response.status_code != 200:
        return response.status_code, response.text
    *_, last, end = events_of(response) if stream else (response.json(), "[DONE]")
    return 200, last["usage"]["completion_tokens"] if end == "[DONE]" else end


@pytest.mark.parametrize("path", PATHS)
def test_a_prefix_returns_to_the_replica_that_holds_it(replicas, router, path):
    prefixes = [text_of(seed, 100) for seed in range(2)]
    # A new prefix goes to the least busy replica, so keep the first one busy.
    body = body_for(path, prefixes[0], max_tokens=380, stream=True)
    with router.stream("POST", path, json=body) as busy:
        lines = busy.raise_for_status().iter_lines()
        next(lines)
        router.post(path, json=body_for(path, prefixes[1], max_tokens=1)).raise_for_status()
        list(lines)
    assert [finished(replica) for replica in replicas] == [1, 1]

    for turn, prefix in enumerate(prefixes[index] for index in (0, 1, 1, 0, 0, 1)):
        body = body_for(path, f"{prefix} {turn}", max_tokens=1)
        usage = router.post(path, json=body).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= 96
    assert [finished(replica) for replica in replicas] == [4, 4]
    assert router.post(path, json=body, headers={"Authorization": "Bearer a"}).status_code == 401


def test_restarting_each_replica_under_load_fails_no_request(replicas, start_replica, router):
    assert ask(router, PATHS[1], "Once", stream=False) == (200, REPLY_TOKENS)
    stop = threading.Event()

    def client(number):
        kinds = itertools.cycle(itertools.product(PATHS, (False, True)))
        outcomes = collections.Counter()
        for turn, (path, stream) in enumerate(itertools.islice(kinds, number, None)):
            if stop.is_set():
                return outcomes
            # Old prefixes pull requests to a replica that is leaving; new ones spread the load.
            prefix = text_of(f"{number} {turn // 4}", 100)
            outcomes[ask(router, path, f"{prefix} {turn}", stream)] += 1

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        try:
            for old in replicas:
                wait_for(lambda old=old: finished(old) >= CLIENTS, 60)
                wait_for(lambda old=old: old.metric("vllm:num_requests_running") >= 2, 60)
                old.process.terminate()
                assert old.process.wait(60) == 0
                new = start_replica(port=old.port)
                wait_for(lambda new=new: finished(new) >= CLIENTS, 60)
        finally:
            stop.set()
    outcomes = sum((client.result() for client in clients), collections.Counter())
    print(outcomes)
    assert set(outcomes) == {(200, REPLY_TOKENS)}
    assert any(re.search(r"Draining [1-9]", old.log) for old in replicas)
