"""Time each API feature over HTTP, with one user and with many, against plain chat.

    features.py MODEL [--users 1 64] [--rounds 3]

Every request generates the same number of tokens. Speculation is off, since its gain depends on
the text and would hide what a feature costs. Each figure is the median over rounds, and each share
compares a feature with the plain runs just before and after it.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from load import passage
from servers import octavo_command, post, running

TOKENS = 48
_ENTRY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
}
SCHEMA = {
    "type": "object",
    "properties": {
        "items": {"type": "array", "minItems": 50, "items": _ENTRY | {"required": ["name"]}}
    },
    "required": ["items"],
}
CONSTRAINED = {"ignore_eos": None}  # these outputs cannot end within TOKENS anyway
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"
FEATURES = {
    "penalties": (
        CHAT,
        {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    ),
    "top-5 logprobs": (CHAT, {"logprobs": True, "top_logprobs": 5}),
    "JSON schema": (
        CHAT,
        CONSTRAINED
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
    "regex": (CHAT, CONSTRAINED | {"structured_outputs": {"regex": "([A-Za-z]{1,12} ){200}"}}),
    "forced tool": (
        CHAT,
        CONSTRAINED
        | {
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
            "tool_choice": "required",
        },
    ),
    "filters, bias, stops": (
        CHAT,
        {"top_p": 0.9, "min_p": 0.01, "logit_bias": {"100": 1}, "stop": ["\n\n\n\n\n\n@"]},
    ),
    "not streamed": (CHAT, {"stream": False}),
    "n = 4": (CHAT, {"n": 4}),
    "Responses": (RESPONSES, {}),
    "Messages": (MESSAGES, {}),
    "completions, prompt scored": (COMPLETIONS, {"echo": True, "logprobs": 1}),
}


def tokens_per_s(port: int, users: int, path: str, fields: dict) -> float:
    def ask(text: str) -> None:
        shapes = {
            CHAT: {"messages": [{"role": "user", "content": text}], "max_tokens": TOKENS},
            COMPLETIONS: {"prompt": text, "max_tokens": TOKENS},
            RESPONSES: {"input": text, "max_output_tokens": TOKENS},
        }
        shapes[MESSAGES] = shapes[CHAT]
        body = shapes[path] | {"stream": True, "ignore_eos": True, "temperature": 0.8} | fields
        with post(port, path, body) as response:
            reply = response.read()
        if not any(end in reply for end in (b'"length"', b"response.incomplete", b'"max_tokens"')):
            raise SystemExit(f"a reply was cut short: {reply[-300:]!r}")

    texts, start = [passage(random.Random(), 16) for _ in range(users)], time.perf_counter()
    with ThreadPoolExecutor(users) as pool:
        list(pool.map(ask, texts))
    return users * fields.get("n", 1) * TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--users", type=int, nargs="+", default=[1, 64])
    args = parser.parse_args()
    samples = {name: {users: [] for users in args.users} for name in ("plain chat", *FEATURES)}
    with running(octavo_command(args.model, "--speculation none")) as (port, _):
        tokens_per_s(port, 1, *FEATURES["JSON schema"])  # the first grammar indexes the vocabulary
        for users in args.users * args.rounds:
            before = tokens_per_s(port, users, CHAT, {})
            for name, feature in FEATURES.items():
                rate, after = (
                    tokens_per_s(port, users, *feature),
                    tokens_per_s(port, users, CHAT, {}),
                )
                samples[name][users].append((rate, 2 * rate / (before + after)))
                samples["plain chat"][users].append((before := after, 1))
    print("| Feature |", *(f"{users} at once, tokens/s | Of plain |" for users in args.users))
    print("|---" * (1 + 2 * len(args.users)) + "|")
    for name, by_users in samples.items():
        medians = [map(statistics.median, zip(*pairs, strict=True)) for pairs in by_users.values()]
        print(f"| {name} |", *(f"{rate:.0f} | {share:.0%} |" for rate, share in medians))


if __name__ == "__main__":
    main()
