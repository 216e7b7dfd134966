"""Run Octavo and a peer in turn under load.py's workloads, and print the ratios.

    compare.py MODEL [--octavo=FLAGS]... [--peer 'COMMAND with {port}'] [--rounds 3]

The peer is OpenVINO GenAI with int8 weights, unless a command is given. Each round takes a fresh
seed, and starts each server anew. A ratio is the median, over the rounds, of the peer's seconds
divided by Octavo's.
"""

import argparse
import json
import random
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from load import WORKLOADS
from servers import octavo_command, running

HERE = Path(__file__).parent
_EXPORT = (
    "import sys; sys.modules['openvino_telemetry'] = None; "
    "from optimum.commands.optimum_cli import main; main()"
)


def genai_command(model: str) -> str:
    folder = HERE / "exports" / Path(model).name
    if not (folder / "openvino_tokenizer.xml").exists():
        options = "--task", "text-generation-with-past", "--weight-format", "int8"
        export = "export", "openvino", "-m", model, *options, folder
        subprocess.run([sys.executable, "-c", _EXPORT, *export], check=True)
    return shlex.join([sys.executable, str(HERE / "genai_peer.py"), str(folder)]) + " {port}"


def time_server(command: str, seed: int, workloads: list[str]) -> dict[str, dict]:
    with running(command) as (port, _):
        load = sys.executable, HERE / "load.py", f"--port={port}", f"--seed={seed}", *workloads
        lines = subprocess.run(load, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {result["workload"]: result for result in map(json.loads, lines.splitlines())}


def print_table(name: str, ours: list[dict], theirs: list[dict]) -> None:
    print(
        f"\n{name}\n| Workload | Octavo, s | Peer, s | Ratio | Range | First token, ms | Peer's |"
    )
    print("|---" * 7 + "|")
    medians = []
    for workload in ours[0]:
        seconds, first_ms = (
            [[run[workload][key] for run in runs] for runs in (ours, theirs)]
            for key in ("seconds", "median_first_token_ms")
        )
        ratios = [peer / octavo for octavo, peer in zip(*seconds, strict=True)]
        medians.append(statistics.median(ratios))
        cells = [
            workload,
            *(f"{statistics.median(values):.1f}" for values in seconds),
            f"{medians[-1]:.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            *(f"{statistics.median(values):.0f}" for values in first_ms),
        ]
        print("|", " | ".join(cells), "|")
    print(f"Geometric mean: {statistics.geometric_mean(medians):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--octavo", action="append", metavar="FLAGS", help="may be repeated")
    parser.add_argument("--peer", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    args = parser.parse_args()

    commands = {
        f"Octavo {flags}": octavo_command(args.model, flags) for flags in args.octavo or [""]
    }
    commands["peer"] = args.peer or genai_command(args.model)
    results = {name: [] for name in commands}
    for _ in range(args.rounds):
        seed = random.randrange(10**9)
        for name, command in commands.items():
            results[name].append(run := time_server(command, seed, args.workloads))
            seconds = {workload: result["seconds"] for workload, result in run.items()}
            print(f"seed {seed}, {name}: {seconds}", file=sys.stderr, flush=True)
    theirs = results.pop("peer")
    for name, ours in results.items():
        print_table(name, ours, theirs)


if __name__ == "__main__":
    main()
