"""Time an OpenAI-compatible server on this machine under five fixed workloads.

    load.py --port 8000 --seed 1 [solo chat rag long agent]

Prints one JSON line per workload. Standard library only, and light enough to share two cores
with the server. Prompts are real prose from Python's own manual, cut at seeded offsets, so a new
seed is an input nobody tuned to. Give the servers being compared the same seed, and never repeat
a seed on a running server: that times its prefix cache. Sampling is at temperature 0.8, because
greedy decoding with `ignore_eos` makes small models loop, which flatters speculative decoding.
Every filter is spelled out, because the servers' defaults differ.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
import urllib.request
from dataclasses import dataclass
from pydoc_data.topics import topics

PROSE = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
CHARS_PER_TOKEN = 4


@dataclass(frozen=True)
class Workload:
    users: int
    requests_each: int
    prompt_tokens: int
    output_tokens: int
    shared_prefix_tokens: int = 0


WORKLOADS = {
    "solo": Workload(1, 2, 64, 128),  # bound by memory bandwidth
    "chat": Workload(16, 1, 256, 128),  # batched decoding mixed with prefill
    "rag": Workload(2, 2, 2048, 16),  # bound by prefill arithmetic
    "long": Workload(8, 1, 1536, 192),  # bound by reading the KV cache
    "agent": Workload(4, 3, 64, 32, shared_prefix_tokens=1024),  # prefix reuse
}


@dataclass(frozen=True)
class Reply:
    first_token_s: float
    total_s: float
    prompt_tokens: int
    output_tokens: int


def passage(rng: random.Random, tokens: int) -> str:
    start = rng.randrange(len(PROSE) - tokens * CHARS_PER_TOKEN)
    return PROSE[start : start + tokens * CHARS_PER_TOKEN]


async def complete(port: int, model: str, prompt: str, max_tokens: int) -> Reply:
    body = json.dumps(
        {
            "model": model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0.8,
            "top_p": 0.95,
            "top_k": 40,
            "min_p": 0.0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ).encode()
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    status = await reader.readline()
    if status.split()[1:2] != [b"200"]:
        raise SystemExit(f"server answered {status!r} {(await reader.read(2000))!r}")
    first, usage = None, None
    async for line in reader:
        if line.startswith(b"data: [DONE]"):
            break
        if line.startswith(b"data: "):
            event = json.loads(line[6:])
            usage = event.get("usage") or usage
            if first is None and any(choice.get("text") for choice in event.get("choices", [])):
                first = time.perf_counter() - start
    total = time.perf_counter() - start
    writer.close()
    if usage is None or usage["completion_tokens"] != max_tokens:
        raise SystemExit(f"asked for {max_tokens} tokens, usage was {usage}")
    return Reply(first or total, total, usage["prompt_tokens"], usage["completion_tokens"])


async def measure(port: int, model: str, name: str, seed: int) -> dict[str, object]:
    work, rng = WORKLOADS[name], random.Random(f"{name}{seed}")
    prefix = passage(rng, work.shared_prefix_tokens)
    scripts = [
        [prefix + passage(rng, work.prompt_tokens) for _ in range(work.requests_each)]
        for _ in range(work.users)
    ]

    async def user(prompts: list[str]) -> list[Reply]:
        return [await complete(port, model, prompt, work.output_tokens) for prompt in prompts]

    start = time.perf_counter()
    replies = [reply for done in await asyncio.gather(*map(user, scripts)) for reply in done]
    seconds = time.perf_counter() - start
    per_token = [(r.total_s - r.first_token_s) / (r.output_tokens - 1) for r in replies]
    return {
        "workload": name,
        "seconds": round(seconds, 2),
        "prompt_tokens": sum(r.prompt_tokens for r in replies),
        "output_tokens_per_s": round(sum(r.output_tokens for r in replies) / seconds, 1),
        "median_first_token_ms": round(1e3 * statistics.median(r.first_token_s for r in replies)),
        "median_per_token_ms": round(1e3 * statistics.median(per_token), 1),
    }


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--seed", type=int, required=True)
    args = parser.parse_args()
    with urllib.request.urlopen(f"http://127.0.0.1:{args.port}/v1/models") as response:
        model = json.load(response)["data"][0]["id"]
    warm_ups = [passage(random.Random(), tokens) for tokens in (1100, 300, *[16] * 14)]
    await asyncio.gather(*(complete(args.port, model, prompt, 16) for prompt in warm_ups))
    await complete(args.port, model, "Warm-up", 16)
    for name in args.workloads:
        result = await asyncio.wait_for(measure(args.port, model, name, args.seed), timeout=900)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
