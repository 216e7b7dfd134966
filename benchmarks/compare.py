"""Run Octavo and its peers in turn under load.py's workloads, and print the ratios.

    compare.py MODEL [--octavo=FLAGS]... [--peers genai vllm ...] [--llama-cpp FOLDER] [--rounds 3]

Each round takes a fresh seed, and starts each server anew. A peer that is far behind another on a
workload sits out its later rounds. A ratio is the median, over the rounds, of the best peer's
seconds divided by Octavo's.
"""

import argparse
import functools
import json
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import peers
from load import WORKLOADS
from servers import octavo_command, running

FAR_BEHIND = 1.25  # in both seconds and time to first token
FIGURES = "seconds", "median_first_token_ms"
Results = dict[str, dict[str, list[dict]]]  # by workload, then server


def time_server(command: str, seed: int, workloads: list[str]) -> list[dict]:
    with running(command) as (port, _):
        load = sys.executable, peers.HERE / "load.py", f"--port={port}", f"--seed={seed}"
        lines = subprocess.run([*load, *workloads], check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line) for line in lines.splitlines()]


def median(runs: list[dict], figure: str = "seconds") -> float:
    return statistics.median(run[figure] for run in runs)


def rivals(by_server: dict[str, list[dict]]) -> dict[str, list[dict]]:
    return {name: runs for name, runs in by_server.items() if not name.startswith("Octavo")}


def is_contender(name: str, by_server: dict[str, list[dict]]) -> bool:
    others = rivals(by_server)
    return name not in others or any(
        median(others[name], figure) < FAR_BEHIND * min(median(r, figure) for r in others.values())
        for figure in FIGURES
    )


def print_tables(results: Results) -> None:
    def row(*cells: object) -> None:
        print("|", " | ".join(map(str, cells)), "|")

    names = list(dict.fromkeys(name for by_server in results.values() for name in by_server))
    row("Seconds (first token, ms; rounds)", *results)
    row(*["---"] * (len(results) + 1))
    for name in names:
        cells = [by_server.get(name) for by_server in results.values()]
        row(
            name,
            *(
                f"{median(r):.1f} ({median(r, FIGURES[1]):.0f}; {len(r)})" if r else ""
                for r in cells
            ),
        )
    for name in (name for name in names if name.startswith("Octavo")):
        cells = []
        for by_server in results.values():
            best = {run["seed"]: run for run in min(rivals(by_server).values(), key=median)}
            own = [run for run in by_server.get(name, []) if run["seed"] in best]
            ratios = sorted(best[run["seed"]]["seconds"] / run["seconds"] for run in own)
            cells.append(
                f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                if own
                else ""
            )
        row(f"{name} against the best peer", *cells)


def draw_chart(results: Results, title: str, file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(1, len(results), figsize=(10, 2.2), sharey=True, squeeze=False)
    for plot, (workload, by_server) in zip(axes[0], results.items(), strict=True):
        colours = ["#999" if name in rivals(by_server) else "#2f6fde" for name in by_server]
        bars = plot.barh(list(by_server), list(map(median, by_server.values())), color=colours)
        plot.bar_label(bars, fmt=" %.1f")
        plot.set(title=workload, xticks=[], xmargin=0.35, frame_on=False)
        plot.tick_params(length=0)
    axes[0][0].invert_yaxis()
    figure.suptitle(f"{title}: seconds for each workload, fewer are better")
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    with_fp8 = {"vLLM E5M2": functools.partial(peers.vllm, cache="fp8_e5m2")}
    makers = {
        "OpenVINO GenAI": peers.genai,
        "vLLM": peers.vllm,
        **(with_fp8 if peers.HAS_AVX512 else {}),
        "llama.cpp": lambda model: peers.llama_cpp(model, args.llama_cpp, args.gguf),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--octavo", action="append", metavar="FLAGS", help="may be repeated")
    parser.add_argument("--peers", nargs="*", choices=makers, help="default: all that can run")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="built, under build/")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="for llama.cpp, in place of Q8_0")
    parser.add_argument("--peer", metavar="COMMAND", help="any other server, with {port}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--log", type=Path, help="keeps each run; those already there count too")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    args = parser.parse_args()

    if args.peers is None:
        args.peers = [] if args.peer else [n for n in makers if args.llama_cpp or n != "llama.cpp"]
    if "llama.cpp" in args.peers and not args.llama_cpp:
        parser.error("llama.cpp needs --llama-cpp")
    commands = {
        f"Octavo {flags}".strip(): octavo_command(args.model, flags)
        for flags in args.octavo or [""]
    }
    commands |= {name: makers[name](args.model) for name in args.peers}
    commands |= {"Other": args.peer} if args.peer else {}

    results: Results = {workload: defaultdict(list) for workload in args.workloads}
    earlier = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    for run in map(json.loads, earlier):
        if run["model"] == args.model and run["workload"] in results:
            results[run["workload"]][run["server"]].append(run)
    for _ in range(args.rounds):
        seed = random.randrange(10**9)
        for name, command in commands.items():
            workloads = [w for w in results if is_contender(name, results[w])]
            for run in time_server(command, seed, workloads) if workloads else []:
                run |= {"model": args.model, "server": name, "seed": seed}
                results[run["workload"]][name].append(run)
                print(line := json.dumps(run), file=sys.stderr, flush=True)
                if args.log:
                    with args.log.open("a") as log:
                        print(line, file=log)
    print_tables(results)
    if args.chart:
        draw_chart(results, Path(args.model).name, args.chart)


if __name__ == "__main__":
    main()
