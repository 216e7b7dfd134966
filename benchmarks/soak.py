"""Overload a server with unruly clients while killing its workers, and check what it promises.

    soak.py MODEL EMBEDDER [--minutes 30]

Twice as many clients as the server holds send seeded requests, through a cache small enough to
force preemption, while a few more embed texts. Some hang up and some stall. Every whole reply must
equal the one that the same request got alone. Workers are killed in turn in the first half only, so
that the second shows their memory. Then 1,000 connections ask at once. Exits with an error if any
promise was broken.
"""

import argparse
import asyncio
import collections
import json
import random
import statistics
import tempfile
import time
import urllib.request

import psutil
from load import passage
from servers import octavo_command, running

HOLDS = 16
SETTINGS = {"max_num_seqs": 8, "max_queued_requests": 8, "max_model_len": 512}
EMBEDDING_CLIENTS = 2
KILL_EVERY_S = 70
REPLY_TIMEOUT_S = 120


async def ask(port: int, body: dict, manner: str = "plain", pause_s: float = 0) -> tuple[str, str]:
    """The outcome, and the text or vectors if the reply was whole."""
    path = b"embeddings" if "input" in body else b"completions"
    stream = "prompt" in body and (
        manner in ("stream", "stall") or (manner == "hang up" and body["seed"] % 2 == 0)
    )
    extras = {"logprobs": 20} if manner == "stall" else {}
    payload = json.dumps(body | extras | {"stream": True} if stream else body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(
            b"POST /v1/%b HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
            % (path, len(payload), payload)
        )
        if manner in ("stall", "hang up"):
            writer.transport.pause_reading()
            await asyncio.sleep(pause_s)
            if manner == "hang up":
                return "hung up", ""
            writer.transport.resume_reading()
        head, _, content = (await asyncio.wait_for(reader.read(), REPLY_TIMEOUT_S)).partition(
            b"\r\n\r\n"
        )
    except (TimeoutError, OSError):
        return "LOST", ""
    finally:
        writer.close()
    if (status := head[9:12].decode()) != "200":
        return status if status in ("429", "503") else "LOST", ""
    if "input" in body:
        return "whole", str([row["embedding"] for row in json.loads(content)["data"]])
    if not stream:
        return "whole", json.loads(content)["choices"][0]["text"]
    *events, last = [line[6:] for line in content.split(b"\n") if line.startswith(b"data: ")] or [
        b""
    ]
    if last != b"[DONE]":
        return "error event" if last.startswith(b'{"error"') else "LOST", ""
    return "whole", "".join(json.loads(event)["choices"][0]["text"] for event in events)


def get(port: int, path: str) -> str:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
        return response.read().decode()


def metric(port: int, name: str) -> float:
    lines = get(port, "/metrics").splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def probe(port: int, end: float) -> list[float]:
    latencies_ms = []
    while (start := time.monotonic()) < end:
        get(port, "/livez")
        latencies_ms.append(1e3 * (time.monotonic() - start))
        time.sleep(0.1)
    return latencies_ms


async def soak(port: int, gateway: psutil.Process, seconds: float) -> dict[str, object]:
    rng = random.Random()
    prefixes = [passage(rng, 80) for _ in range(3)]
    bodies = [
        {
            "prompt": rng.choice(prefixes) + passage(rng, 12),
            "seed": seed,
            "ignore_eos": True,
            "max_tokens": rng.randint(8, 130),
        }
        for seed in range(24)
    ]
    texts = [[passage(rng, rng.randint(4, 60)) for _ in range(1 + n % 4)] for n in range(24)]
    cases = {
        kind: [(body, await ask(port, body)) for body in own]
        for kind, own in {
            "completions": bodies,
            "embeddings": [{"input": x} for x in texts],
        }.items()
    }
    assert all(alone[0] == "whole" for own in cases.values() for _, alone in own)
    outcomes, start = {kind: collections.Counter() for kind in cases}, time.monotonic()
    end, killed, memory_mb = start + seconds, [], []

    async def check(kind: str, manner: str) -> str:
        body, alone = rng.choice(cases[kind])
        pause_s = rng.uniform(0, 20 if manner == "stall" else 3)
        reply = await ask(port, body, manner, pause_s)
        return "MIXED" if reply[0] == "whole" and reply != alone else reply[0]

    async def client(kind: str) -> None:
        while time.monotonic() < end:
            (manner,) = rng.choices(["plain", "stream", "hang up", "stall"], [4, 4, 2, 1])
            outcomes[kind][outcome := await check(kind, manner)] += 1
            await asyncio.sleep(rng.random() if outcome in ("429", "503") else 0)

    async def kill_then_watch() -> None:
        while time.monotonic() + KILL_EVERY_S < start + seconds / 2:
            await asyncio.sleep(KILL_EVERY_S)
            killed.append(min(gateway.children(), key=psutil.Process.create_time))
            killed[-1].kill()
        for _ in range(4):
            await asyncio.sleep((end - time.monotonic()) / (4 - len(memory_mb)))
            memory_mb.append(
                [process.memory_info().rss >> 20 for process in (gateway, *gateway.children())]
            )

    clients = [client("completions") for _ in range(2 * HOLDS)]
    clients += [client("embeddings") for _ in range(EMBEDDING_CLIENTS)]
    latencies_ms, *_ = await asyncio.gather(
        asyncio.to_thread(probe, port, end), kill_then_watch(), *clients
    )
    burst = collections.Counter(
        await asyncio.gather(*(check("completions", "stream") for _ in range(1000)))
    )
    await asyncio.sleep(1)
    report = {
        "outcomes": outcomes,
        "burst_of_1000": burst,
        "worker_kills": len(killed),
        "preemptions": metric(port, "vllm:num_preemptions_total"),
        "livez_p99_ms": round(statistics.quantiles(latencies_ms, n=100)[98], 1),
        "gateway_and_workers_mb_in_second_half": memory_mb,
    }
    promises = {
        "no lost or mixed reply": not any(x["LOST"] or x["MIXED"] for x in outcomes.values()),
        "both models replied": all(x["whole"] for x in outcomes.values()),
        "a burst gets replies or 429s": burst.keys() == {"whole", "429"},
        "preemption happened": report["preemptions"] > 0,
        "no leaked block": metric(port, "vllm:kv_cache_usage_perc") == 0,
        "no leaked process": len(gateway.children(True)) == len(cases)
        and not any(p.is_running() for p in killed),
        "flat memory": sum(memory_mb[-1]) < 1.03 * sum(memory_mb[0]),
        "/livez under 100 ms": report["livez_p99_ms"] < 100,
    }
    return report | {"broken": [promise for promise, kept in promises.items() if not kept]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("embedder")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kv-cache-size", default="7MiB", help="the default suits SmolLM2-135M")
    args = parser.parse_args()
    generator = {"model": args.model, "kv_cache_size": args.kv_cache_size} | SETTINGS
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        print(json.dumps({"models": [generator, args.embedder]}), file=config, flush=True)
        with running(octavo_command([], f"--config {config.name}")) as (port, server):
            report = asyncio.run(soak(port, psutil.Process(server.pid), 60 * args.minutes))
    print(json.dumps(report, indent=2))
    raise SystemExit(bool(report["broken"]) or server.returncode)


if __name__ == "__main__":
    main()
