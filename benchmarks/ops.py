"""Time each kind of op on the `cpu` back end, by running a step with only that kind in its table.

    ops.py MODEL [--cache-dir FOLDER]

The row `none` is what a step costs with no ops, which each other row includes. Experts'
rows reuse the last layer's routing, so they say nothing of a prompt.
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

from steps import batch_of

from octavo.backends.choice import choose_backend
from octavo.config.settings import Settings

STEPS = {  # sequences, tokens of each, and the position
    "1 user at 300": (1, 1, 300),
    "16 users at 300": (16, 1, 300),
    "192 prompt tokens at 1,024": (1, 192, 1024),
}
ROUNDS = 16  # a decoding step's cost depends on its place in a block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--cache-dir", type=Path)
    given = {name: value for name, value in vars(parser.parse_args()).items() if value}
    executor = choose_backend(Settings(backend="cpu", **given)).load().executor
    program = executor._model._program
    kinds = defaultdict(list, whole=program._ops, none=[])
    for op in program._ops:
        kinds[op[1][0].function.__name__].append(op)
    print("| Milliseconds |", " | ".join(STEPS), "|", "\n" + "|---" * (len(STEPS) + 1) + "|")
    results = defaultdict(list)
    for sequences, tokens, position in STEPS.values():
        offsets = range(ROUNDS) if tokens == 1 else [0] * 3
        batches = [batch_of(executor, sequences, tokens, position + n) for n in offsets]
        used = batches[0].block_ids.max() + executor.recurrent.most_blocks
        executor._blocks[: used + 1] = 0  # unwritten memory is all one page, which stays in cache
        for name, program._ops in kinds.items():
            program._table, seconds = None, []
            for batch in batches[:1] + batches:
                start = time.perf_counter()
                executor.forward(batch) if name == "whole" else program.run(batch)
                seconds.append(time.perf_counter() - start)
            results[name].append(f"{1e3 * statistics.mean(seconds[1:]):.2f}")
    for name, cells in results.items():
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
