"""What each format's weights cost in accuracy, beside their size.

    sizes.py MODEL [int4 int5 int6 FILE.gguf ...] [--log FILE] [--chart FILE.svg]

Each one's weights are decoded and scored in transformers, in float32, so that only they count. The
text is from Python's manual, on which nothing is calibrated. It takes models with no experts.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from octavo.backends.cpu.coded_panels import read_rows
from octavo.backends.cpu.entry import open_entry
from octavo.backends.cpu.recipes import recipes
from octavo.config.host import inspect_host
from octavo.config.settings import Settings
from octavo.models.description import open_model
from octavo.models.families import read_spec
from octavo.models.formats.gguf.file import GgufFile
from octavo.models.formats.gguf.tensors import original_tensors
from octavo.models.formats.quantized import decoded
from octavo.models.formats.reader import open_checkpoint
from octavo.models.locate import locate
from octavo.quality.fidelity import Fidelity

TOPICS = "execmodel", "formatstrings"


def load_file(network: torch.nn.Module, file: str) -> int:
    """Returns the size of its tensors, or nearly: the tokenizer is in there too."""
    tensors = original_tensors(GgufFile(locate(file, None)))
    for name, parameter in network.named_parameters():
        parameter.copy_(torch.tensor(decoded(tensors.read(name))))
    return Path(file).stat().st_size


def load_format(network: torch.nn.Module, settings: Settings) -> int:
    """Returns the size of all that is stored."""
    model = open_model(settings)
    spec, checkpoint = read_spec(model.description.config), open_checkpoint(model)
    weights, _ = open_entry(settings, model, spec, settings.weights, inspect_host().cores)
    parameters = network.state_dict()
    for name in parameters.keys() - {"lm_head.weight"}:
        if parameters[name].ndim == 1:  # which a file may have changed
            parameters[name].copy_(torch.tensor(checkpoint.tensor(name, len(parameters[name]))))
    for stage, matrices in zip(spec.stages, weights.stages, strict=True):
        for role, recipe in recipes(stage).items():
            (source,), kept = recipe.sources, recipe.inputs >= 0
            values = np.empty((source.outputs, source.inputs), np.float32)
            for panel, outputs in enumerate(recipe.outputs.reshape(-1, 64)):
                rows = read_rows(matrices[role], 64 * panel + np.flatnonzero(outputs >= 0))
                values[outputs[outputs >= 0]] = rows.compress(kept, 1) / recipe.scale
            if recipe.input_norm:
                values /= checkpoint.norm_weights(recipe.input_norm, source.inputs)
            parts = torch.from_numpy(values).split([size for _, size in source.parts])
            for (module, _), part in zip(source.parts, parts, strict=True):
                parameters[f"{module}.weight"].copy_(part)
    if not network.config.tie_word_embeddings:
        table = weights.embed(np.arange(spec.vocab_size)).reshape(spec.vocab_size, -1)
        table = table[:, : spec.hidden_size] / spec.embedding_scale
        network.get_input_embeddings().weight.copy_(torch.from_numpy(table))
    return weights.total_bytes


def draw_chart(rows: list[dict], file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    lines = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: row["bytes"]):
        lines[row["model"]]["Octavo" if row["format"].startswith("int") else "llama.cpp"].append(
            row
        )
    figure, axes = pyplot.subplots(1, len(lines), figsize=(10, 3.6), squeeze=False)
    for plot, (model, makers) in zip(axes[0], lines.items(), strict=True):
        for maker, own in makers.items():
            sizes, costs = [row["bytes"] / 1e6 for row in own], [row["kl"] for row in own]
            plot.plot(sizes, costs, "o-", label=maker, c="#2f6fde" if maker == "Octavo" else "#999")
            for row, *point in zip(own, sizes, costs, strict=True):
                plot.annotate(row["format"], point, (5, 5), textcoords="offset points")
        plot.set(title=Path(model).name, xlabel="MB", ylabel="KL from float32", yscale="log")
        plot.margins(0.15)
        plot.legend(frameon=False, loc="lower left")
    figure.tight_layout()
    figure.savefig(file, metadata={"Date": None})


def measure(name: str, formats: list[str], tokens: int):
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = [" ".join(topics[topic].split()) for topic in TOPICS]
    ids = torch.tensor(
        [x[: tokens // 2] for x in AutoTokenizer.from_pretrained(name)(texts).input_ids]
    )
    reference = network(ids).logits.flatten(0, 1).numpy()
    for choice in formats:
        if choice.endswith(".gguf"):
            label, size = Path(choice).stem.rpartition("-")[2], load_file(network, choice)
        else:
            label, size = choice, load_format(network, Settings(model=name, weights=choice))
        (fidelity := Fidelity()).add(reference, network(ids).logits.flatten(0, 1).numpy())
        figures = {"bytes": size, "kl": fidelity.kl, "agreement": fidelity.agreement}
        yield {"model": name, "format": label} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("formats", nargs="*", help="choices of --weights, and GGUF files")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--log", type=Path, help="keeps each result; those already there count too")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    earlier = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    rows = list(map(json.loads, earlier))
    for row in measure(args.model, args.formats, args.tokens) if args.formats else []:
        rows.append(row)
        print(line := json.dumps(row), flush=True)
        if args.log:
            with args.log.open("a") as log:
                print(line, file=log)
    if args.chart:
        draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()
