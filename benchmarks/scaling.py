"""Time the `cpu` back end's steps on more and more threads, and check that the bits stay the same.

    scaling.py MODEL [--threads 1 2 4 8 16] [--cache-dir FOLDER]

`large_model.py --prepare-only` makes a MODEL of random weights.
"""

import argparse
import statistics
import time

import numpy as np

from octavo.backends.choice import choose_backend
from octavo.config.settings import Settings
from octavo.engine.interfaces import Batch, Chunk

# Sequences, and each one's cached and new tokens.
STEPS = {
    "1 user at 300": (1, 300, 1),
    "16 users at 300": (16, 300, 1),
    "192 prompt tokens at 1,024": (1, 1024, 192),
}
REPEATS = 15


def time_step(executor, sequences: int, past: int, new: int) -> tuple[float, bytes]:
    """Median seconds, and the last logits. Tokens differ each time, so that experts do."""
    random, groups = np.random.default_rng(0), len(executor.cache_groups)
    count = -(-(past + new) // executor.block_tokens)
    tables = np.arange(sequences * groups * count).reshape(sequences, groups, count)

    def forward(tables: np.ndarray, start: int, size: int) -> np.ndarray:
        tokens = random.integers(0, 256, (len(tables), size)).tolist()
        chunks = [
            Chunk(own, start, table, [size - 1]) for own, table in zip(tokens, tables, strict=True)
        ]
        return executor.forward(Batch.of(chunks, executor.block_tokens))

    for number in range(sequences):
        for start in range(0, past, 192):
            forward(tables[number : number + 1], start, min(192, past - start))
    seconds = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        logits = forward(tables, past, new)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), logits.tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--cache-dir", default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    first = None
    print("| Threads; ms (speed-up) |", " | ".join(STEPS), "|")
    for threads in options.pop("threads"):
        executor = (
            choose_backend(Settings(backend="cpu", threads=threads, **options)).load().executor
        )
        results = [time_step(executor, *step) for step in STEPS.values()]
        executor.shutdown()
        first = first or results
        if [logits for _, logits in results] != [logits for _, logits in first]:
            raise SystemExit(f"{threads} threads give other logits.")
        cells = [
            f"{1e3 * seconds:.1f} ({before / seconds:.1f})"
            for (seconds, _), (before, _) in zip(results, first, strict=True)
        ]
        print(f"| {threads} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
