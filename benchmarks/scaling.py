"""Time the `cpu` back end's steps on more and more threads, and check that the bits stay the same.

    scaling.py MODEL [--weights FORMAT] [--threads 1 2 4 8 16]

The last two columns are NumPy's, and show what the machine itself gains from those threads.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash
from steps import STEPS, batches_for, load_executor, mean_ms, model_parser
from threadpoolctl import threadpool_limits

from octavo.config.host import inspect_host

_READ_BYTES, _SIDE, _PRODUCTS = 2 << 30, 512, 20


def best_seconds(work: Callable[[int], object], threads: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        list(pool.map(work, range(threads)))
        return time.perf_counter() - started

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        return min(once() for _ in range(4))


def machine_limits(threads: int) -> tuple[float, float]:
    """Gigabytes read, and billions of float32 operations, in a second."""
    parts = np.array_split(np.ones(_READ_BYTES // 4, np.int32), threads)
    square = np.ones((_SIDE, _SIDE), np.float32)
    reading = best_seconds(lambda n: parts[n].max(), threads)
    multiplying = best_seconds(
        lambda _: [(square @ square)[0, 0] for _ in range(_PRODUCTS)], threads
    )
    return _READ_BYTES / reading / 1e9, threads * _PRODUCTS * 2 * _SIDE**3 / multiplying / 1e9


def main() -> None:
    parser, cores = model_parser(__doc__), inspect_host().cores
    doubling = sorted({2**n for n in range(cores.bit_length())} | {cores})
    parser.add_argument("--threads", type=int, nargs="+", default=doubling)
    args, first, digests = parser.parse_args(), [], set()
    print("| Threads; ms (speed-up) |", " | ".join(STEPS), "| Reading, GB/s | float32, Gop/s |")
    for threads in args.threads:
        executor, times, digest = load_executor(args, threads), [], xxhash.xxh3_64()
        for step in STEPS.values():
            times.append(mean_ms(executor.forward, batches := batches_for(executor, *step)))
            digest.update(executor.forward(batches[-1]).tobytes())
        executor.shutdown()
        first = first or times
        digests.add(digest.hexdigest())
        if len(digests) > 1:
            raise SystemExit(f"{threads} threads give other logits.")
        cells = [f"{ms:.1f} ({before / ms:.1f})" for ms, before in zip(times, first, strict=True)]
        cells += [f"{limit:.0f}" for limit in machine_limits(threads)]
        print(f"| {threads} |", " | ".join(cells), "|", flush=True)
    print(f"{executor._workspace.kernels.instruction_set.name} kernels; logits {digests.pop()}")


if __name__ == "__main__":
    main()
