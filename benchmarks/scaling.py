"""Time the `cpu` back end's steps on more and more threads, and check that the bits stay the same.

    scaling.py MODEL [--threads 1 2 4 8 16] [--cache-dir FOLDER]

`random_model.py` makes a MODEL of random weights.
"""

import argparse
import statistics
import time

from steps import batch_of

from octavo.backends.choice import choose_backend
from octavo.config.settings import Settings

# Sequences, and each one's cached and new tokens.
STEPS = {
    "1 user at 300": (1, 300, 1),
    "16 users at 300": (16, 300, 1),
    "192 prompt tokens, from 1,024 on": (1, 1024, 192),
}
REPEATS = 9


def time_step(executor, sequences: int, past: int, new: int) -> tuple[float, bytes]:
    """Median seconds, and the last logits. Tokens differ each time, so that experts do."""
    end = past + REPEATS * new
    for start in range(0, past, size := 192 // sequences):
        executor.forward(batch_of(executor, sequences, min(size, past - start), start, end))
    seconds = []
    for start in range(past, end, new):
        batch, started = batch_of(executor, sequences, new, start, end), time.perf_counter()
        logits = executor.forward(batch)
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
