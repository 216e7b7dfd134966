"""What each format's weights cost in accuracy, beside their size.

    sizes.py MODEL [int4 int5 int6 FILE.gguf ...] [--serve-files] [--log FILE] [--chart FILE.svg]

Each one's weights are decoded and scored in transformers, in float32, so that only they count. The
text is from Python's manual, on which nothing is calibrated. `served_kl` is that of Octavo's own
kernels with the int8 cache: from float32, or for a file from its own decoded weights.

Each text's first position is not scored. Only a prompt of one token samples there, and its error
can outweigh that of all the others.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from octavo.backends.choice import choose_backend
from octavo.backends.cpu.coded_panels import read_rows
from octavo.backends.cpu.recipes import recipes
from octavo.backends.cpu.weights import Weights
from octavo.config.settings import Settings
from octavo.engine.interfaces import Batch, Chunk, Executor
from octavo.models.description import open_model
from octavo.models.families import read_spec
from octavo.models.formats.gguf.file import GgufFile
from octavo.models.formats.gguf.tensors import original_tensors
from octavo.models.formats.quantized import decoded
from octavo.models.formats.reader import open_checkpoint
from octavo.models.locate import locate
from octavo.quality.fidelity import Fidelity

TOPICS = "execmodel", "formatstrings"
STEP_TOKENS = 128


def file_tensors(file: str) -> dict[str, np.ndarray]:
    tensors = original_tensors(GgufFile(locate(file, None)))

    def read(name: str) -> np.ndarray:
        if len(shape := tensors.shape(name)) == 3:  # experts, which are read one at a time
            return np.stack([decoded(tensors.read(name, expert)) for expert in range(shape[0])])
        return decoded(tensors.read(name))

    return {name: read(name) for name in tensors.names}


def format_tensors(settings: Settings, weights: Weights) -> dict[str, np.ndarray]:
    """Under the checkpoint's names."""
    model = open_model(settings)
    spec, checkpoint = read_spec(model.description.config), open_checkpoint(model)
    stored, found = checkpoint._tensors, defaultdict(list)
    for layer, matrices in zip(spec.layers, weights.stages, strict=False):
        for role, recipe in recipes(layer).items():
            if recipe.stays_exact:
                continue
            (source,), kept = map(checkpoint._stored, recipe.sources), recipe.inputs >= 0
            norm = (
                checkpoint.norm_weights(recipe.input_norm, source.inputs)
                if recipe.input_norm
                else 1
            )
            panels = recipe.outputs.reshape(-1, 64)
            for expert in range(recipe.experts or 1):
                values = np.empty((source.outputs, source.inputs), np.float32)
                for panel, outputs in enumerate(panels, expert * len(panels)):
                    rows = read_rows(matrices[role], 64 * panel + np.flatnonzero(outputs >= 0))
                    values[outputs[outputs >= 0]] = rows.compress(kept, 1) / (recipe.scale * norm)
                parts = np.split(values, np.cumsum([size for _, size in source.parts[:-1]]))
                for (module, _), part in zip(source.parts, parts, strict=True):
                    found[checkpoint._find(module.format(expert=expert), "weight")].append(part)
    if not spec.is_tied:
        raise SystemExit("This takes models whose head is their embedding table.")
    table = weights.embed(np.arange(spec.vocab_size)).reshape(spec.vocab_size, -1)
    found[checkpoint._find(spec.embedding.parts[0][0], "weight")] = [
        table[:, : spec.hidden_size] / spec.embedding_scale
    ]
    return {
        name: np.reshape(found.pop(name), stored.shape(name))
        if name in found
        else decoded(stored.read(name))
        for name in stored.names
    }


def decoded_logits(name: str, tensors: dict[str, np.ndarray], ids: torch.Tensor) -> np.ndarray:
    config = AutoConfig.from_pretrained(name)
    network, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict={name: torch.tensor(tensors.pop(name)) for name in list(tensors)},
        dtype=torch.float32,
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    return network(ids).logits.numpy()


def served_logits(executor: Executor, ids: torch.Tensor) -> np.ndarray:
    parts, blocks = [], np.arange(-(-ids.shape[1] // executor.block_tokens))
    for tokens in ids.tolist():
        for first in range(0, len(tokens), STEP_TOKENS):
            own = tokens[first : first + STEP_TOKENS]
            batch = Batch.of([Chunk(own, first, blocks, range(len(own)))], executor.block_tokens)
            parts.append(executor.forward(batch).copy())
    return np.concatenate(parts).reshape(*ids.shape, -1)


def compare(reference: np.ndarray, logits: np.ndarray) -> Fidelity:
    """Both are [texts, tokens, vocabulary]."""
    fidelity = Fidelity()
    for expected, got in zip(reference, logits, strict=True):
        fidelity.add(expected[1:], got[1:])
    return fidelity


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


def measure(name: str, formats: list[str], tokens: int, serves_files: bool):
    texts = [" ".join(topics[topic].split()) for topic in TOPICS]
    ids = torch.tensor(
        [x[: tokens // 2] for x in AutoTokenizer.from_pretrained(name)(texts).input_ids]
    )
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    reference = network(ids).logits.numpy()
    del network
    for choice in formats:
        is_file, executor = choice.endswith(".gguf"), None
        given = {"model": choice} if is_file else {"model": name, "weights": choice}
        settings = Settings(backend="cpu", kv_cache_dtype="int8", **given)
        if serves_files or not is_file:
            executor = choose_backend(settings).load().executor
        tensors = file_tensors(choice) if is_file else format_tensors(settings, executor._weights)
        fidelity = compare(reference, logits := decoded_logits(name, tensors, ids))
        row = {
            "model": name,
            "format": Path(choice).stem.rpartition("-")[2],
            "bytes": Path(choice).stat().st_size if is_file else executor._weights.total_bytes,
            "kl": fidelity.kl,
            "agreement": fidelity.agreement,
        }
        if executor:
            served = compare(logits if is_file else reference, served_logits(executor, ids))
            row |= {"served_kl": served.kl, "served_bytes": executor._weights.total_bytes}
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("formats", nargs="*", help="choices of --weights, and GGUF files")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--serve-files", action="store_true")
    parser.add_argument("--log", type=Path, help="keeps each result; those already there count too")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    earlier = args.log.read_text().splitlines() if args.log and args.log.exists() else []
    rows = list(map(json.loads, earlier))
    for row in (
        measure(args.model, args.formats, args.tokens, args.serve_files) if args.formats else []
    ):
        rows.append(row)
        print(line := json.dumps(row), flush=True)
        if args.log:
            with args.log.open("a") as log:
                print(line, file=log)
    if args.chart:
        draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()
