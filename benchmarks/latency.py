"""Time what one user feels: guessing ahead, and the pause when someone sends a long prompt.

    latency.py MODEL [--draft-model MODEL] [--rounds 3]

`edit` asks for a passage back with a small change; `prose` is open-ended, at temperature 0.8.
Servers with and without guessing get the same seeded requests in turn, so they write the same text.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from load import passage
from servers import octavo_command, post, running

LONG_PROMPT_TOKENS = 4000


def tasks(rng: random.Random) -> dict[str, dict]:
    edit = "Copy this text, replacing 'the' with 'a'. Reply with the text only.\n\n"
    prose = "Write a long story in which someone reads this:\n\n"
    return {
        name: {
            "messages": [{"role": "user", "content": content}],
            "temperature": temperature,
            "seed": rng.randrange(10**9),
            "max_tokens": 192,
        }
        for name, content, temperature in (
            ("edit", edit + passage(rng, 220), 0),
            ("prose", prose + passage(rng, 32), 0.8),
        )
    }


def decode(port: int, body: dict) -> tuple[float, int, str]:
    """Seconds after the first token, the tokens in that time, and the text."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    with post(port, "/v1/chat/completions", body | options) as reply:
        chunks = [(time.perf_counter(), json.loads(line[6:])) for line in reply if b"{" in line]
    text = "".join(c["delta"].get("content", "") for _, chunk in chunks for c in chunk["choices"])
    return chunks[-1][0] - chunks[0][0], chunks[-1][1]["usage"]["completion_tokens"] - 1, text


def longest_pause_ms(port: int, rng: random.Random, streams: int = 4) -> float:
    def follow(text: str) -> float:
        body = {"prompt": text, "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with post(
            port, "/v1/completions", body | {"logprobs": 0}
        ) as reply:  # a chunk for each token
            lines = itertools.takewhile(lambda _: not ended, reply)
            times = [time.perf_counter() for line in lines if b"{" in line]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    with post(port, "/tokenize", {"prompt": passage(rng, 2 * LONG_PROMPT_TOKENS)}) as reply:
        prompt, ended = json.load(reply)["tokens"][:LONG_PROMPT_TOKENS], False
    with ThreadPoolExecutor(streams) as pool:
        pauses = pool.map(follow, [passage(rng, 16) for _ in range(streams)])
        time.sleep(1)
        post(port, "/v1/completions", {"prompt": prompt, "max_tokens": 1}).close()
        ended = True
        return 1e3 * max(pauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft-model", help="time this too, instead of the pause")
    parser.add_argument("--flags", default="", help="for every server")
    parser.add_argument("--rounds", type=int, default=3)
    args, rng = parser.parse_args(), random.Random()
    flags = {"none": "--speculation none", "lookup": ""}
    flags |= {"draft model": f"--draft-model {args.draft_model}"} if args.draft_model else {}
    with contextlib.ExitStack() as stack:
        ports = {
            name: stack.enter_context(running(octavo_command(args.model, f"{own} {args.flags}")))[0]
            for name, own in flags.items()
        }
        runs = {}
        for _ in range(args.rounds):
            for (task, body), name in itertools.product(tasks(rng).items(), ports):
                runs.setdefault((task, name), []).append(decode(ports[name], body))
        for (task, name), own in runs.items():
            seconds, tokens, texts = zip(*own, strict=True)
            same = texts == tuple(text for *_, text in runs[task, "none"])
            print(f"{task}, {name}: {sum(tokens) / sum(seconds):.1f} tokens/s; same text: {same}")
        if not args.draft_model:
            pauses = [longest_pause_ms(ports["lookup"], rng) for _ in range(args.rounds)]
            print(
                f"Longest pause: median {statistics.median(pauses):.0f} ms, worst {max(pauses):.0f}"
            )


if __name__ == "__main__":
    main()
