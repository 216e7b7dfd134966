"""Builds a model's cache entry: packed weights, and what the number formats cost it."""

from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
from tokenizers import Tokenizer

from octavo.backends.cpu.architecture import Architecture
from octavo.backends.cpu.checkpoint import Checkpoint
from octavo.backends.cpu.entry import MEASUREMENTS_FILE, SERVED, Guarded, Measurements
from octavo.backends.cpu.guard import Bench
from octavo.backends.cpu.kernels.layout import ADDRESS_FIELDS, MATRICES_PER_LAYER
from octavo.backends.cpu.kernels.step import run_step
from octavo.backends.cpu.packing import pack
from octavo.backends.cpu.quantize import quantize
from octavo.backends.cpu.weights import Weights, WeightsWriter, delete_weights
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import progress
from octavo.models.description import Model
from octavo.quality.fidelity import sample_text
from octavo.simd.compiler import cache_machine_code


def build(
    folder: Path, model: Model, arch: Architecture, weights: str, threads: int, cache_dir: Path
) -> None:
    """`weights` is "bf16", "int8", or "auto" for int8 in all the layers that can afford it."""
    checkpoint = Checkpoint(model.source.fetch_weights(), arch.fp8_block)
    exact_name = SERVED if weights == "bf16" else "exact"
    writer = WeightsWriter(folder, exact_name)
    with closing(writer), progress("Packing weights", arch.layers) as advance:
        exact = pack(arch, checkpoint, writer, advance)

    tokens = Tokenizer.from_file(str(model.tokenizer_file)).encode(sample_text()).ids
    tokens = [token for token in tokens if token < arch.vocab_size]
    cache_machine_code(cache_dir, run_step)
    with progress("Compiling kernels and measuring the cache formats", 4) as advance:
        bench = Bench(arch, exact, tokens[: model.description.context_tokens], threads)
        cache_costs = {"bf16": 0.0}
        for name in "fp8_e4m3", "fp8_e5m2", "int8":
            advance()
            cache_costs[name] = bench.cache_cost([name] * arch.layers)
        if not np.isfinite(cache_costs["int8"]):
            raise OctavoError(
                f"{model.source.name} computes NaN on plain text: its weights are damaged."
            )
        kept, cost = bench.guard_cache("fp8_e4m3", cache_costs["fp8_e4m3"])
        advance()

    rounding = Guarded([], 0.0)
    if weights != "bf16":
        with closing(WeightsWriter(folder, SERVED)) as writer:
            rounding = _round(bench, exact, writer, guarded=weights == "auto")
        delete_weights(folder, exact_name)
    measurements = Measurements(rounding, Guarded(sorted(kept), cost), cache_costs)
    (folder / MEASUREMENTS_FILE).write_bytes(msgspec.json.encode(measurements))


def _round(bench: Bench, exact: Weights, writer: WeightsWriter, guarded: bool) -> Guarded:
    writer.write([exact.embeddings()])
    table = []
    with progress("Rounding weights to int8", len(exact.table)) as advance:
        for matrix, samples in zip(exact.table, bench.inputs(), strict=True):
            table.append(quantize(exact, matrix, samples, writer))
            advance()
    rounded = writer.publish(table)
    cost = bench.weights_cost(rounded)
    kept, cost = bench.guard_weights(rounded, cost) if guarded else (set(), cost)
    for number, matrix in enumerate(exact.table):
        if number // MATRICES_PER_LAYER in kept:
            table[number] = exact.copy(matrix, ADDRESS_FIELDS, writer)
    writer.publish(table)
    return Guarded(sorted(kept), cost)
