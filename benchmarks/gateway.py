"""Time the gateway alone, over the tests' engine that answers at once.

    gateway.py MODEL [--users 64] [--rate 40000] [--growth]

The gateway has one core to itself. The engine and the clients share the others. Tokens that wait
are merged into one chunk, so chunks a second is the figure for a token in every chunk. MODEL must
write its calls in the Hermes format, or have a template that knows no tools.
"""

import argparse
import json
import os
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from servers import octavo_command, post, running
from tokenizers import Tokenizer

FAULTS = Path(__file__).parents[1] / "tests/support/faults"
TOKENS = 2000
WORDS = " The river runs down to the sea, and the ships go out with the tide."
OPENINGS = {"text": "", "call": '<tool_call>\n{"name": "write", "arguments": {"text": "'}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
HELLO = {"role": "user", "content": "Hello"}


def chat(tokens: int, turns: int = 0) -> dict:
    function = {"name": "write", "arguments": json.dumps({"text": WORDS})}
    turn = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": WORDS},
    ]
    tool = {"type": "function", "function": {"name": "write", "parameters": SCHEMA}}
    return {"messages": [HELLO, *turn * turns], "max_tokens": tokens, "tools": [tool]}


def responses(tokens: int, turns: int = 0) -> dict:
    arguments = json.dumps({"text": WORDS})
    turn = [
        {"type": "function_call", "call_id": "1", "name": "write", "arguments": arguments},
        {"type": "function_call_output", "call_id": "1", "output": WORDS},
    ]
    tool = {"type": "function", "name": "write", "parameters": SCHEMA}
    return {"input": [HELLO, *turn * turns], "max_output_tokens": tokens, "tools": [tool]}


def messages(tokens: int, turns: int = 0) -> dict:
    use = {"type": "tool_use", "id": "1", "name": "write", "input": {"text": WORDS}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": WORDS}
    turn = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    tool = {"name": "write", "input_schema": SCHEMA}
    return {"messages": [HELLO, *turn * turns], "max_tokens": tokens, "tools": [tool]}


APIS = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}


def stream(port: int, path: str, body: dict, reply: str) -> int:
    """Returns the number of chunks. The engine picks its reply by the salt."""
    with post(port, path, body | {"stream": True, "cache_salt": reply}) as response:
        events = response.read()
    assert b"<tool_call>" not in events, "The call was not recognised."
    return events.count(b"data: {")


def timed(gateway: psutil.Process, work: Callable[[], int]) -> tuple[int, float, float]:
    """Chunks, seconds, and the gateway's CPU seconds."""
    started, busy_s = time.perf_counter(), sum(gateway.cpu_times()[:2])
    chunks = work()
    return chunks, time.perf_counter() - started, sum(gateway.cpu_times()[:2]) - busy_s


def measure_speed(port: int, gateway: psutil.Process, users: int) -> None:
    def measure(path: str, label: str, body: dict, reply: str) -> None:
        with ThreadPoolExecutor(users) as pool:
            chunks, seconds, busy_s = timed(
                gateway,
                lambda: sum(pool.map(lambda _: stream(port, path, body, reply), range(users))),
            )
        print(
            f"{path}, {label}: {users * TOKENS / seconds:,.0f} tokens/s in {chunks / seconds:,.0f} "
            f"chunks/s, with the gateway's core {busy_s / seconds:.0%} busy"
        )

    measure("/v1/completions", "text", {"prompt": "Hello", "max_tokens": TOKENS}, "text")
    for path, shape in APIS.items():
        measure(path, "no tools", shape(TOKENS) | {"tools": []}, "text")
        measure(path, "tools on, text", shape(TOKENS), "text")
        measure(path, "tools on, a call", shape(TOKENS), "call")


def measure_growth(port: int, gateway: psutil.Process) -> None:
    def cpu_ms(path: str, body: dict, reply: str, repeats: int) -> float:
        _, _, busy_s = timed(
            gateway, lambda: sum(stream(port, path, body, reply) for _ in range(repeats))
        )
        return 1000 * busy_s / repeats

    for path, shape in APIS.items():
        for label, reply, small, large in [
            ("200 and 2,000 calls of history", "text", shape(1, 200), shape(1, 2000)),
            ("4,000 and 40,000 tokens of arguments", "call", shape(4000), shape(40_000)),
        ]:
            small_ms, large_ms = cpu_ms(path, small, reply, 10), cpu_ms(path, large, reply, 2)
            print(f"{path}, {label}: {small_ms:.0f} and {large_ms:.0f} ms of the gateway's CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--users", type=int, default=64)
    parser.add_argument(
        "--rate", type=float, default=1e9, help="hold the engine to so many tokens/s"
    )
    parser.add_argument(
        "--growth", action="store_true", help="time ten times the history and the arguments"
    )
    args = parser.parse_args()
    tokenizer = Tokenizer.from_pretrained(args.model)
    scripts = {
        name: [tokenizer.encode(text, add_special_tokens=False).ids for text in (opening, WORDS)]
        for name, opening in OPENINGS.items()
    }
    own, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    faults = json.dumps({"tokens_per_s": args.rate, "scripts": scripts})
    environment = shlex.join(["env", f"PYTHONPATH={FAULTS}", f"FAULTS={faults}"])
    command = f"{environment} {octavo_command(args.model, f'--max-num-seqs {args.users}')}"
    with running(command) as (port, process):
        gateway = psutil.Process(process.pid)
        gateway.cpu_affinity([own])
        if args.growth:
            measure_growth(port, gateway)
        else:
            measure_speed(port, gateway, args.users)


if __name__ == "__main__":
    main()
