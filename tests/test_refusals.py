"""What an operator learns of refused requests, and when their clients are told to come back."""

import asyncio
import contextlib
import heapq
import itertools
import json
import logging
import random
import socket

import openai
import pytest

from octavo.diagnostics.errors import BadRequest, Overloaded, Unauthorized
from octavo.gateway import refusals
from octavo.gateway.admission import Admission, Backlog
from octavo.gateway.metrics import Metrics

KEY, SECRET = "sesame-4711", "My private words"


def test_each_refusal_is_logged_and_counted_without_its_text(serve):
    flags = "--log-format=json", "--max-num-seqs=1", "--max-queued-requests=0", "--speculation=none"
    server = serve(*flags, f"--api-key={KEY}", faults={"step_s": 0.1})
    replies = [server.complete(), server.http.get("/version", headers={"x-api-key": SECRET})]
    server.http.headers["authorization"] = f"Bearer {KEY}"
    schema = {"type": "object", "properties": {SECRET: {"type": SECRET}}}
    replies += [
        server.complete(prompt=SECRET, temperature=9),
        server.complete(logit_bias={SECRET: 1}),
        server.complete(guided_json=schema),
        server.complete(prompt=SECRET * 50),
        server.http.post("/v1/messages", content=SECRET),
        server.complete(model=SECRET),
        server.http.post("/chat/completions", params={"key": KEY}),
    ]
    body = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body):
        replies.append(server.complete(prompt=SECRET))
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{SECRET}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")

    *lines, not_http = [x for x in map(json.loads, _json_lines(server)) if "status" in x]
    assert [(line["id"], line["status"]) for line in lines] == [
        (reply.headers["x-request-id"], reply.status_code) for reply in replies
    ]
    assert [(line["status"], line.get("param"), line["cause"][:28]) for line in lines] == [
        (401, None, "No API key was sent"),
        (401, None, "The API key is wrong"),
        (400, "temperature", "Input should be less than or"),
        (400, "logit_bias", "String should match pattern "),
        (400, "guided_json", "invalid_value"),
        (400, "prompt", "context_length_exceeded"),
        (400, None, "Send the header `Content-Typ"),
        (404, "model", "model_not_found"),
        (404, None, "route_not_found"),
        (429, None, "queue_full"),
    ]
    assert (lines[-2]["path"], lines[-2]["client"]) == ("/chat/completions", "127.0.0.1")
    assert "not valid HTTP" in not_http["cause"]
    assert "private" not in server.log and KEY not in server.log
    counts = {"unauthorized": 2, "bad_request": 6, "not_found": 2, "overloaded": 1}
    assert {r: server.metric("octavo_rejections_total", reason=r) for r in counts} == counts


def _json_lines(server):
    return [line for line in server.log.splitlines() if line.startswith("{")]


def test_a_flood_of_refusals_makes_few_lines_and_hides_no_other(caplog, monkeypatch):
    monkeypatch.setattr(refusals, "_PERIOD_S", 0)
    metrics = Metrics("model")

    async def flood():
        record = refusals.Refusals(lambda _: metrics).record
        for error in [BadRequest("No.")] * 1000 + [Unauthorized("No.")]:
            record(error, "id", {})
        await asyncio.sleep(0.01)
        record(BadRequest("No."), "later", {})

    with caplog.at_level(logging.WARNING):
        asyncio.run(flood())
    fields = [record.fields for record in caplog.records]
    assert [line["status"] for line in fields] == [400] * 20 + [401, 400, 400]
    assert (fields[-2]["count"], fields[-1]["id"]) == (980, "later")


def simulate(batches, running=64, limit=320):
    """Clients that try three times, on a made-up clock. A batch is a count of requests and each
    one's seconds, and begins when the last has ended. Gives the last one's losses and seconds."""
    now, order, draw = 0.0, itertools.count(), random.Random(0)
    admission = Admission(limit, Backlog(running, limit, lambda: now))
    for count, seconds in batches:
        started, lost, waiting, busy = now, 0, [], 0
        events = [(now + n / 500, next(order), 3, None) for n in range(count)]
        while events:
            now, _, tries, place = heapq.heappop(events)
            if place:
                place.close()
                busy -= 1
            else:
                try:
                    (place := contextlib.ExitStack()).enter_context(admission.admit(1))
                    waiting.append(place)
                except Overloaded as error:
                    assert 1 <= error.retry_after_s <= openai._constants.MAX_RETRY_AFTER_DELAY
                    lost += tries == 1
                    if tries > 1:
                        again = now + error.retry_after_s, next(order), tries - 1, None
                        heapq.heappush(events, again)
            while waiting and busy < running:
                busy += 1
                end = now + seconds * draw.uniform(0.9, 1.1), next(order), 0, waiting.pop(0)
                heapq.heappush(events, end)
    return lost, now - started


@pytest.mark.parametrize("before", [[], [(2000, 0.01)]], ids=["cold", "after quick ones"])
@pytest.mark.parametrize(
    ("count", "seconds"), [(400, 1), (400, 6), (400, 30), (400, 60), (700, 6), (1000, 6)]
)
def test_a_batch_that_follows_retry_after_loses_nothing(before, count, seconds):
    lost, taken = simulate([*before, (count, seconds)])
    assert not lost
    assert taken < count / 64 * seconds + 120


def test_retry_after_follows_the_pace_of_the_queue():
    def wait_s(each_s):
        now = 0.0
        backlog = Backlog(64, 320, lambda: now)
        for _ in range(2000):
            now += each_s
            backlog.record(held=320, ended=1)
        return backlog.book(1)

    assert [wait_s(each_s) for each_s in (0.001, 0.1, 0.5, 5)] == [1, 17, 81, 120]


@pytest.mark.slow
def test_the_default_client_finishes_a_batch_that_overfills_the_queue(serve):
    server = serve("--max-num-seqs=4", "--max-queued-requests=12", faults={"step_s": 0.25})

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            options = {"max_tokens": 12, "extra_body": {"ignore_eos": True}}
            chat = {"model": "", "messages": [{"role": "user", "content": "Hello"}]}
            asks = [client.chat.completions.create(**chat, **options) for _ in range(24)]
            return await asyncio.gather(*asks)

    assert {reply.usage.completion_tokens for reply in asyncio.run(ask_all())} == {12}
    assert server.metric("octavo_rejections_total", reason="overloaded") >= 8
