"""Time each feature on a usual input and on one ten times its size, to find what grows too fast.

    breadth.py MODEL [--flags=FLAGS]

Prompts are fresh, so no prefix is cached. A ratio well over ten deserves a profile. An embedder and
a reranker are served beside the model.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time

from load import passage
from servers import octavo_command, post, running

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BESIDE = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SHORT = {"max_tokens": 8, "ignore_eos": True}


def text(tokens: int) -> str:
    return passage(random.Random(), tokens)


def texts(count: int, tokens: int = 32) -> list[str]:
    return [text(tokens) for _ in range(count)]


def turns(count: int, tokens: int = 24) -> list[dict]:
    roles = ["assistant", "user"] * count
    return [{"role": role, "content": text(tokens)} for role in roles[-count:]]


def schema(fields: int) -> dict:
    names = [f"field_{random.randrange(10**6)}" for _ in range(fields)]
    properties = {name: {"type": "string"} for name in names}
    return {"type": "object", "properties": properties, "required": names}


def tools(count: int) -> list[dict]:
    return [
        {"type": "function", "function": {"name": f"tool_{n}", "parameters": schema(2)}}
        for n in range(count)
    ]


# Each takes a scale of 1 or 10.
REQUESTS = {
    "Chat, 5 turns": lambda k: (CHAT, SHORT | {"messages": turns(5 * k)}),
    "Chat, a reply of 40 tokens": lambda k: (
        CHAT,
        SHORT | {"messages": turns(1, 4), "max_tokens": 40 * k, "stream": True},
    ),
    "Responses, 5 turns": lambda k: (
        "/v1/responses",
        {"input": turns(5 * k), "max_output_tokens": 8},
    ),
    "Messages, 5 turns": lambda k: ("/v1/messages", {"messages": turns(5 * k), "max_tokens": 8}),
    "Counting the tokens of 50 turns": lambda k: (
        "/v1/messages/count_tokens",
        {"messages": turns(50 * k)},
    ),
    "Embedding 16 texts": lambda k: ("/v1/embeddings", {"input": texts(16 * k)}),
    "Reranking 16 documents": lambda k: (
        "/v1/rerank",
        {"query": text(8), "documents": texts(16 * k)},
    ),
    "Scoring 150 tokens, top 5": lambda k: (
        COMPLETIONS,
        {"prompt": text(150 * k), "echo": True, "logprobs": 5, "max_tokens": 0},
    ),
    "A batch of 4 prompts": lambda k: (
        COMPLETIONS,
        SHORT | {"prompt": texts(4 * k)},
    ),
    "`n` = 4": lambda k: (CHAT, SHORT | {"messages": turns(1, 100), "n": 4 * k}),
    "2 tools, one required": lambda k: (
        CHAT,
        {"messages": turns(1), "tools": tools(2 * k), "tool_choice": "required", "max_tokens": 8},
    ),
    "A schema of 20 fields": lambda k: (
        CHAT,
        {"messages": turns(1), "structured_outputs": {"json": schema(20 * k)}, "max_tokens": 8},
    ),
    "Tokenizing 5,000 tokens": lambda k: ("/tokenize", {"prompt": text(5000 * k)}),
    "Detokenizing 800 tokens": lambda k: ("/detokenize", {"tokens": list(range(800 * k))}),
}


def time_request(port: int, path: str, body: dict) -> float:
    started = time.perf_counter()
    with post(port, path, body) as reply:
        reply.read()
    return time.perf_counter() - started


def time_quality(model: str, flags: str, tokens: int) -> float:
    with tempfile.NamedTemporaryFile("w") as data:
        print(text(2 * tokens), file=data, flush=True)
        options = "--weights=auto", f"--data={data.name}", f"--tokens={tokens}", "--json"
        command = sys.executable, "-m", "octavo", "quality", model, *options, *flags.split()
        started = time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True)
        assert json.loads(done.stdout)["tokens"] == tokens
        return time.perf_counter() - started


def main() -> None:
    def row(name: str, usual: float, large: float) -> None:
        print(
            f"| {name} | {1e3 * usual:,.0f} | {1e3 * large:,.0f} | {large / usual:.1f} |",
            flush=True,
        )

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--flags", default="")
    args = parser.parse_args()
    print("| Usual input | ms | Ten times it, ms | Ratio |\n|---|---|---|---|")
    with running(octavo_command([args.model, *BESIDE], args.flags)) as (port, _):
        time_request(port, *REQUESTS["A schema of 20 fields"](1))  # indexes the vocabulary
        for name, make in REQUESTS.items():
            row(name, *(time_request(port, *make(scale)) for scale in (1, 10)))
    time_quality(args.model, args.flags, 20)  # prepares the unquantized model
    row("`quality`, 200 tokens", *(time_quality(args.model, args.flags, n) for n in (200, 2000)))


if __name__ == "__main__":
    main()
