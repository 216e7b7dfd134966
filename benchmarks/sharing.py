"""Time a chat stream and a flood of indexing on one server: each alone, and then together.

sharing.py CHAT_MODEL EMBEDDER [--flags '--cache-dir DIR']
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
from load import passage
from servers import octavo_command, post, running

_CLIENTS, _TEXTS, _TEXT_TOKENS = 8, 8, 128
_ALONE_S = 1.5


def stream(port: int, tokens: int) -> dict:
    body = {"prompt": passage(random.Random(), 64), "max_tokens": tokens, "ignore_eos": True}
    began = time.monotonic()
    with post(port, "/v1/completions", body | {"stream": True}) as response:
        times = [time.monotonic() for line in response if line.startswith(b"data: {")]
    return {
        "tokens_per_s": (tokens - 1) / (times[-1] - times[0]),
        "first_token_ms": 1e3 * (times[0] - began),
        "longest_gap_ms": 1e3 * max(b - a for a, b in itertools.pairwise(times)),
    }


@contextlib.contextmanager
def flood(port: int) -> Iterator[dict]:
    """What it yields has the rate afterwards."""
    ends, rate, stop = [], {}, threading.Event()

    def client() -> None:
        rng = random.Random()
        while not stop.is_set():
            texts = [passage(rng, _TEXT_TOKENS) for _ in range(_TEXTS)]
            body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
            post(port, "/v1/embeddings", body).read()
            ends.append(time.monotonic())

    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(_CLIENTS)]
        try:
            time.sleep(0.3)
            ends.clear()
            began = time.monotonic()
            yield rate
            rate["texts_per_s"] = _TEXTS * len(ends) / (time.monotonic() - began)
        finally:
            stop.set()
    for each in clients:
        each.result()


def idle_cores(server: psutil.Process) -> float:
    def used_s() -> float:
        return sum(sum(part.cpu_times()[:2]) for part in server.children(recursive=True))

    before = used_s()
    time.sleep(1)
    return used_s() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chat")
    parser.add_argument("embedder")
    parser.add_argument("--flags", default="")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()
    alone, together = [], []
    with running(octavo_command([args.chat, args.embedder], args.flags)) as (port, process):
        stream(port, args.tokens)
        for _ in range(args.rounds):
            with flood(port) as rate:
                time.sleep(_ALONE_S)
            alone.append(stream(port, args.tokens) | rate)
            with flood(port) as rate:
                chat = stream(port, args.tokens)
            together.append(chat | rate)
        print(f"idle workers use {idle_cores(psutil.Process(process.pid)):.2f} cores")
    shares = [b["tokens_per_s"] / a["tokens_per_s"] for a, b in zip(alone, together, strict=True)]
    print("the stream keeps", ", ".join(f"{share:.0%}" for share in shares))
    for name, runs in ("alone", alone), ("together", together):
        medians = {key: round(statistics.median(run[key] for run in runs), 1) for key in runs[0]}
        print(name, json.dumps(medians))


if __name__ == "__main__":
    main()
