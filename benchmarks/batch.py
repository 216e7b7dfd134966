"""Time `octavo run-batch` beside a server that gets the same rows over HTTP, and watch its memory.

    batch.py MODEL --rows 10000 [--route embeddings] [--flags '--cache-dir DIR']

Chat rows ask one of 20 documents a question, in shuffled order. The server's client keeps as many
under way as the batch does. Neither time includes loading the model.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from load import passage
from servers import octavo_command, running

_UNDER_WAY = 128
_DOCUMENTS = 20


def make_rows(count: int, route: str) -> list[dict]:
    rng = random.Random(1)
    documents = [passage(rng, 100) for _ in range(_DOCUMENTS)]

    def body() -> dict:
        if route == "embeddings":
            return {"input": passage(rng, 24), "encoding_format": "base64"}
        messages = [{"role": "user", "content": f"{rng.choice(documents)}\n{passage(rng, 3)}?"}]
        return {"messages": messages, "max_tokens": 2, "temperature": 0, "ignore_eos": True}

    return [{"custom_id": str(n), "url": f"/v1/{route}", "body": body()} for n in range(count)]


def time_batch(model: str, flags: str, rows: list[dict]) -> dict:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        source, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        out.touch()
        command = [sys.executable, "-m", "octavo", "run-batch", model, "-i", source, "-o", out]
        samples, done, workers = [], 0, []  # the rows done, and each process's memory
        with out.open("rb") as results:
            process = psutil.Popen([*command, *shlex.split(flags)], stderr=log)
            while process.poll() is None:
                time.sleep(0.25)
                done += results.read().count(b"\n")
                with contextlib.suppress(psutil.Error, IndexError):
                    workers = workers or process.children()  # a search that takes milliseconds
                    parts = process, workers[0]
                    samples.append((done, [part.memory_info().rss >> 20 for part in parts]))
        log.seek(0)
        if out.read_bytes().count(b'"error":null}\n') != len(rows):
            raise SystemExit(log.read())
        seconds = float(re.search(r"rows took (\S+) s", log.read())[1])
    memory = {
        f"{share:.0%}": min(samples, key=lambda sample: abs(sample[0] - share * len(rows)))[1]
        for share in (0.1, 0.5, 0.9)
    }
    return {"rows_per_s": round(len(rows) / seconds, 1), "gateway_worker_mib": memory}


async def time_server(port: int, rows: list[dict]) -> dict:
    waiting, began = iter(rows), time.monotonic()

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for row in waiting:
            body = json.dumps(row["body"]).encode()
            writer.write(
                b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
                b"Content-Length: %d\r\n\r\n%b" % (row["url"].encode(), len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.split()[1] == b"200", head
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        writer.close()

    await asyncio.gather(*(client() for _ in range(_UNDER_WAY)))
    return {"rows_per_s": round(len(rows) / (time.monotonic() - began), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument(
        "--route", choices=["chat/completions", "embeddings"], default="chat/completions"
    )
    parser.add_argument("--flags", default="")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = make_rows(args.rows, args.route)
    subprocess.run(
        [sys.executable, "-m", "octavo", "prepare", args.model, *shlex.split(args.flags)]
    )
    for _ in range(args.rounds):
        with running(octavo_command(args.model, args.flags)) as (port, _):
            print("server", json.dumps(asyncio.run(time_server(port, rows))), flush=True)
        print("run-batch", json.dumps(time_batch(args.model, args.flags, rows)), flush=True)


if __name__ == "__main__":
    main()
