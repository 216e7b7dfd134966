"""Time the gateway alone, over the tests' engine that answers at once.

    gateway.py MODEL [--users 64] [--rate 25000]

The gateway has one core to itself. The engine and the clients share the others. Tokens that wait
are merged into one chunk, so chunks a second is the figure for a token in every chunk.
"""

import argparse
import json
import os
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from servers import octavo_command, post, running

FAULTS = Path(__file__).parents[1] / "tests/support/faults"
TOKENS = 2000
SHAPES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": TOKENS},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": TOKENS},
    "/v1/responses": {"input": "Hello", "max_output_tokens": TOKENS},
}


def count_chunks(port: int, path: str) -> int:
    with post(port, path, SHAPES[path] | {"stream": True}) as reply:
        return reply.read().count(b"data: {")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--users", type=int, default=64)
    parser.add_argument(
        "--rate", type=float, default=1e9, help="hold the engine to so many tokens/s"
    )
    args = parser.parse_args()
    own, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others)
    faults = json.dumps({"tokens_per_s": args.rate})
    environment = shlex.join(["env", f"PYTHONPATH={FAULTS}", f"FAULTS={faults}"])
    command = f"{environment} {octavo_command(args.model, f'--max-num-seqs {args.users}')}"
    with running(command) as (port, process), ThreadPoolExecutor(args.users) as pool:
        gateway = psutil.Process(process.pid)
        gateway.cpu_affinity([own])
        for path in SHAPES:
            started, busy_s = time.perf_counter(), -sum(gateway.cpu_times()[:2])
            chunks = sum(pool.map(count_chunks, [port] * args.users, [path] * args.users))
            seconds, busy_s = time.perf_counter() - started, busy_s + sum(gateway.cpu_times()[:2])
            print(
                f"{path}: {args.users * TOKENS / seconds:,.0f} tokens/s in {chunks / seconds:,.0f} "
                f"chunks/s, with the gateway's core {busy_s / seconds:.0%} busy"
            )


if __name__ == "__main__":
    main()
