"""Headers, uploads and upgrades: what a connection may ask of the server."""

import asyncio
import contextlib
import http.client
import json
import os
import select
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from fastapi import FastAPI

from octavo.diagnostics.errors import BadRequest, Overloaded
from octavo.gateway import limits
from octavo.gateway.api import completions
from support.bystanders import undisturbed
from support.servers import Server, wait_for

KEY = b"Authorization: Bearer sesame\r\n"
POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
PROBE = b"GET /livez HTTP/1.1\r\nHost: a\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
BODY = b'{"prompt": "a", "max_tokens": 3, "ignore_eos": true}'
LENGTH = b"Content-Length: %d\r\n\r\n" % len(BODY)
MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tiny, cache_dir, tmp_path_factory):
    """Waits for two seconds of silence, where a real one waits for twenty."""
    log, faults = tmp_path_factory.mktemp("http") / "log", {"limits": {"REQUEST_SILENCE_S": 2}}
    server = Server(tiny(), cache_dir, log, "--api-key=sesame", faults=faults)
    server.http.headers["authorization"] = "Bearer sesame"
    yield from server.as_fixture()


@pytest.fixture
def send():
    """Opens a connection, and sends it some bytes."""
    with contextlib.ExitStack() as stack:

        def connect(server, *parts):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.settimeout(30)
            for part in parts:
                connection.sendall(part)
            return connection

        yield connect


def reply_on(connection):
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read())


def test_the_bystanders_notice_a_stall(server):
    with pytest.raises(AssertionError, match="/livez took"), undisturbed(server):
        os.kill(server.process.pid, signal.SIGSTOP)
        time.sleep(1)
        os.kill(server.process.pid, signal.SIGCONT)


def test_an_endless_head_is_refused_at_once(server, send):
    cases = [
        (PROBE + b"X: ", b"a", 431),
        (PROBE, b"a", 431),
        (PROBE, b"a:b\r\n", 431),
        (b"GET /", b"a", 414),
        (b"", b"\r\n", 431),
        (POST + KEY + CHUNKED + b"1\r\na\r\n0\r\nTrailer: ", b"a", 431),
        (POST + KEY + CHUNKED + b"1;extension=", b"a", 431),
        (b"", b"\x16", 400),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", b"a", 400),
    ]
    with undisturbed(server, spare_mib=64):
        for start, filler, status in cases:
            connection = send(server, start)
            with contextlib.suppress(ConnectionError):  # after the server has lingered for it
                for _ in range(100):
                    connection.sendall(filler * (MIB // len(filler)))
            assert reply_on(connection)[0] == status, start


def test_a_head_may_reach_each_limit(server, send):
    def padded(size):
        return (PROBE + b"X: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    def with_url(size):
        return b"GET %b HTTP/1.1\r\nHost: a\r\n\r\n" % b"/livez?".ljust(size, b"a")

    def with_lines(count):
        return PROBE + b"a:b\r\n" * (count - 1) + b"\r\n"

    for make, most, status in [
        (padded, limits.HEAD_BYTES, 431),
        (with_url, limits.URL_BYTES, 414),
        (with_lines, limits.HEADERS, 431),
    ]:
        connection = send(server)
        for size, expected in (most, 200), (most, 200), (most + 1, status):
            connection.sendall(make(size))
            assert reply_on(connection)[0] == expected


def test_bad_http_is_refused_with_its_cause(server, send):
    for head, cause in (
        (PROBE + b"Host: b\r\n", "Host"),
        (POST + b"Content-Length: a\r\n", "Length"),
    ):
        status, reply = reply_on(send(server, head + b"\r\n"))
        assert (status, cause in reply["error"]["message"]) == (400, True)


def test_silence_and_trickles_time_out_but_a_slow_upload_does_not(server, send):
    starts = [PROBE, POST + KEY + LENGTH + b"{", POST + KEY + CHUNKED]
    silent = [send(server, start) for start in starts]
    trickling = [send(server, PROBE + b"X: "), send(server, POST + KEY + CHUNKED + b"fff\r\n")]
    idle, keyless = send(server), send(server, POST + LENGTH)
    slow = send(server, POST + KEY + CHUNKED)
    for _ in range(30):
        time.sleep(0.1)
        slow.sendall(b"1000\r\n%b\r\n" % (b" " * 0x1000))
        for connection in trickling:
            connection.sendall(b" ")
    assert len(select.select(trickling, [], [], 1)[0]) == 2
    slow.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY))
    idle.sendall(PROBE + b"\r\n")
    statuses = [reply_on(connection)[0] for connection in [*silent, *trickling, slow, idle]]
    assert statuses == [408] * 5 + [200] * 2
    assert (reply_on(keyless)[0], keyless.recv(1)) == (401, b"")


def test_stalled_uploads_are_bounded_and_do_not_spoil_the_exit(serve, send):
    server = serve()
    gateway = psutil.Process(server.process.pid)
    before = gateway.memory_info().rss
    start = POST + b"Content-Length: %d\r\n\r\n" % (5 * MIB)
    with undisturbed(server, spare_mib=300):
        stalled = [send(server, start, b" " * 4 * MIB) for _ in range(100)]
        assert reply_on(send(server, start, BODY.ljust(5 * MIB)))[0] == 200
    assert gateway.memory_info().rss - before < 250 * MIB
    server.process.terminate()
    statuses = [reply_on(connection)[0] for connection in stalled]
    assert statuses[0] == 429
    assert set(statuses) <= {408, 429, 503}
    assert server.process.wait(20) == 0
    assert "Traceback" not in server.log


def test_a_body_in_tiny_chunks_holds_nobody_up(server, send):
    chunks = b"1\r\n \r\n" * MIB + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)
    with undisturbed(server):
        for key, status in (KEY, 200), (b"", 401):
            assert reply_on(send(server, POST + key + CHUNKED, chunks))[0] == status


def test_bodies_that_are_slow_to_validate_hold_nobody_up(server):
    turns = [{"role": "user", "content": [{"type": "text", "text": "a"}] * 5}] * 4000
    tools = [{"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b"}] * 110}]
    slow = [
        ("/v1/messages", {"messages": turns}),
        ("/v1/responses", {"input": "a", "tools": tools * 256}),
        ("/v1/completions", {"prompt": [[1]] * 200_000 + ["a"]}),
        ("/v1/completions", {"prompt": "a", "logit_bias": {f"a{n}": "b" for n in range(4000)}}),
        ("/v1/chat/completions", {f"max_tokens_{n}": 1 for n in range(100, 228)}),
    ]
    with undisturbed(server), ThreadPoolExecutor(10) as pool:
        replies = pool.map(lambda case: server.http.post(case[0], json=case[1]), slow * 2)
        assert {reply.status_code for reply in replies} == {400}


def test_bodies_that_wait_to_be_parsed_are_bounded():
    """With no connections, which stop counting a request once its client has left."""
    app, body = FastAPI(), b"[]".ljust(limits.BODY_BYTES)
    app.include_router(completions.router)
    most = limits.ALL_REQUESTS_BYTES // len(body)

    async def post_all():
        transport, headers = httpx.ASGITransport(app), {"content-type": "application/json"}
        async with httpx.AsyncClient(transport=transport, base_url="http://a") as client:
            posts = [
                client.post("/v1/completions", content=body, headers=headers)
                for _ in range(most + 2)
            ]
            return await asyncio.gather(*posts, return_exceptions=True)

    assert list(map(type, asyncio.run(post_all()))) == [BadRequest] * most + [Overloaded] * 2


def test_pipelining_works_up_to_a_bound(server, send):
    connection = send(
        server, (POST + KEY + LENGTH + BODY) * 2 + PROBE + b"Connection: close\r\n\r\n"
    )
    assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 3
    with undisturbed(server, spare_mib=64):
        flood = send(server, (PROBE + b"\r\n") * 500_000)
        assert flood.makefile("rb").read().count(b"HTTP/1.1 200") < 1000


def test_a_stream_ends_when_its_client_leaves_with_another_request_waiting(server, send):
    body = b'{"prompt": "a", "max_tokens": 500, "n": 32, "ignore_eos": true, "stream": true}'
    first = POST + KEY + b"Content-Length: %d\r\n\r\n" % len(body) + body
    connection = send(server, first + PROBE + b"\r\n")
    connection.recv(1)
    connection.close()
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort"))


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
def test_an_offer_to_upgrade_is_declined_and_the_body_kept(server, send, protocol):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: %b\r\nHTTP2-Settings: AAMA\r\n"
    head = POST + KEY + offer % protocol
    connection = send(server)
    for parts in (
        [head + LENGTH + BODY],
        [head + LENGTH, BODY],
        [head + CHUNKED + b"%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)],
        [head + b"Connection: close\r\n" + LENGTH + BODY + PROBE],
    ):
        for part in parts:
            connection.sendall(part)
            time.sleep(0.05)
        status, reply = reply_on(connection)
        assert (status, reply["usage"]["completion_tokens"]) == (200, 3)
    assert "upgrade" not in server.log.lower()


def test_a_stream_has_no_line_breaks_but_its_own(server):
    text = "a\u2028b\u2029c\x85d\x0b\x0c\x1c\r"
    for path, body in {
        "/v1/completions": {"prompt": text, "echo": True, "max_tokens": 1},
        "/v1/responses": {"input": "a", "instructions": text, "max_output_tokens": 1},
    }.items():
        stream = server.http.post(path, json=body | {"stream": True}).text
        assert stream.splitlines() == stream.split("\n")[:-1]
        first = next(line for line in stream.splitlines() if line.startswith("data: "))
        assert json.dumps(text)[:-1] in json.dumps(json.loads(first[6:]))
