"""Time each kind of op on the `cpu` back end, by running a step with only that kind in its table.

    ops.py MODEL [--weights FORMAT] [--threads N]

The row `none` is what a step costs with no ops, which each other row includes. Experts'
rows reuse the last layer's routing, so they say nothing of a prompt.
"""

from collections import defaultdict

from steps import STEPS, batches_for, load_executor, mean_ms, model_parser


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    executor = load_executor(args, args.threads)
    program = executor._model._program
    kinds = defaultdict(list, whole=program._ops, none=[])
    for op in program._ops:
        kinds[op[1][0].function.__name__].append(op)
    print("| Milliseconds |", " | ".join(STEPS), "|", "\n" + "|---" * (len(STEPS) + 1) + "|")
    results = defaultdict(list)
    for step in STEPS.values():
        batches = batches_for(executor, *step)
        for name, program._ops in kinds.items():
            program._table = None
            run = executor.forward if name == "whole" else program.run
            results[name].append(f"{mean_ms(run, batches):.2f}")
    for name, cells in results.items():
        print(f"| {name} ({len(kinds[name])}) |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
