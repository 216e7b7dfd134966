"""Runs the compiled step: owns its buffers and the threads that share it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from octavo.backends.cpu.architecture import Architecture, groups_in
from octavo.backends.cpu.attention_plan import AttentionPlanner
from octavo.backends.cpu.kernels import layout
from octavo.backends.cpu.kernels.attention import BAND_ROWS
from octavo.backends.cpu.kernels.cache import WIDE_PANEL_BYTES, page_bytes
from octavo.backends.cpu.kernels.layout import Decoder, Floats, Integers, Records, Scratch, Step
from octavo.backends.cpu.kernels.operands import OPERAND_BYTES
from octavo.backends.cpu.kernels.step import PHASES_PER_MATRIX, run_step
from octavo.backends.cpu.kernels.tally import EXTRA_PLANES
from octavo.backends.cpu.rope import Rotations
from octavo.backends.cpu.weights import Array
from octavo.engine.interfaces import Batch
from octavo.simd.memory import allocate
from octavo.simd.vector import LANES, VECTOR_BYTES

CACHE_FORMATS = {
    "fp8_e4m3": layout.CACHE_E4M3,
    "int8": layout.CACHE_INT8,
    "fp8_e5m2": layout.CACHE_E5M2,
    "bf16": layout.CACHE_BFLOAT16,
}


def block_bytes(arch: Architecture, cache_formats: list[str]) -> int:
    """`cache_formats` has an entry for each layer."""
    pages = sum(page_bytes(CACHE_FORMATS[name], arch.head_groups) for name in cache_formats)
    return pages * arch.kv_heads


def build_decoder(
    arch: Architecture,
    matrices: Records,
    cache_formats: list[str],
    blocks: int,
    first_layer: int = 0,
) -> Decoder:
    shape = np.zeros(1, layout.SHAPE)
    for name in layout.SHAPE.names or ():
        shape[name] = getattr(arch, name)
    layers = np.zeros(len(cache_formats), layout.LAYER)
    layers["cache_format"] = [CACHE_FORMATS[name] for name in cache_formats]
    layers["page_bytes"] = [page_bytes(code, arch.head_groups) for code in layers["cache_format"]]
    layers["cache_offset"] = (layers["page_bytes"].cumsum() - layers["page_bytes"]) * arch.kv_heads
    layers["window"] = arch.layer_windows[first_layer:][: len(layers)]
    layers["rope"] = arch.layer_ropes[first_layer:][: len(layers)]
    cache = allocate((blocks, block_bytes(arch, cache_formats)), np.uint8)
    return Decoder(shape, layers, matrices, cache)


class Forward:
    def __init__(
        self, arch: Architecture, threads: int, max_rows: int, max_logit_rows: int
    ) -> None:
        self._arch = arch
        self._rotations = Rotations(arch.ropes, arch.head_groups * LANES)
        hidden, heads = groups_in(arch.hidden_size), arch.heads * arch.head_groups
        widest = max(hidden, heads, groups_in(arch.intermediate_size))
        row_bytes = max_rows * max(OPERAND_BYTES)
        self.residual = allocate((max_rows, hidden, LANES), np.float32)
        self.operands = allocate((layout.MATRICES_PER_LAYER + 1, widest * row_bytes), np.uint8)
        self._branch = allocate(self.residual.shape, np.float32)
        self._queries = allocate((heads * row_bytes,), np.uint8)
        self._logits = allocate((max_logit_rows, groups_in(arch.vocab_size), LANES), np.float32)
        self._scratches = [_make_scratch(arch) for _ in range(threads)]
        self._planner = planner = AttentionPlanner(arch, threads)
        tally = arch.head_groups + EXTRA_PLANES, planner.split_rows, LANES
        self._tallies = allocate((planner.most_tallies, arch.kv_heads, *tally), np.float32)
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "kernels")

    def embed(self, embeddings: Array, token_ids: Integers) -> Floats:
        embedded: Floats = (embeddings[token_ids].astype(np.uint32) << 16).view(np.float32)
        return embedded * np.float32(self._arch.embedding_scale)

    def run(self, decoder: Decoder, batch: Batch, embedded: Floats) -> Floats:
        """Returns [logit rows, vocabulary], in a buffer that the next call overwrites."""
        rows = len(batch.positions)
        if rows > len(self.residual) or len(batch.logit_rows) > len(self._logits):
            raise ValueError(
                "The batch is larger than the buffers, and kernels do not check bounds."
            )
        self.residual[:rows] = embedded
        rotations = self._rotations.at(batch.positions)
        phases = PHASES_PER_MATRIX * len(decoder.matrices)
        runs, tallies = self._planner.plan(batch)
        step = Step(
            positions=batch.positions,
            table_starts=batch.block_starts[:-1].repeat(np.diff(batch.token_starts)),
            block_ids=batch.block_ids,
            logit_rows=batch.logit_rows,
            logits_before=batch.logit_rows.searchsorted(np.arange(rows + 1)).astype(np.int32),
            attention_runs=runs,
            tallies=self._tallies,
            arrivals=np.zeros((len(decoder.layers), tallies, self._arch.kv_heads), np.int64),
            rotations=rotations.reshape(*rotations.shape[:3], -1, LANES),
            residual=self.residual,
            branch=self._branch,
            queries=self._queries,
            operands=self.operands,
            logits=self._logits,
            # New counters each time: a helper that wakes after the step has ended finds no work.
            progress=np.zeros((phases, len(self._scratches) + 1, 8), np.int64),
        )
        for thread, scratch in enumerate(self._scratches[1:], 1):
            self._helpers.submit(run_step, decoder, step, scratch, thread)
        run_step(decoder, step, self._scratches[0], 0)
        logits = self._logits.reshape(len(self._logits), -1)
        return logits[: len(batch.logit_rows), : self._arch.vocab_size]

    def close(self) -> None:
        self._helpers.shutdown()


def _make_scratch(arch: Architecture) -> Scratch:
    rows = max(layout.ATTENTION_ROWS, arch.queries_per_kv)
    return Scratch(
        sums=allocate((max(2, arch.head_groups), layout.CHUNK_ROWS, LANES), np.float32),
        keys=allocate((arch.head_groups, WIDE_PANEL_BYTES), np.uint8),
        values=allocate((arch.head_groups, WIDE_PANEL_BYTES), np.uint8),
        cache_scales=allocate((2, LANES), np.float32),
        scores=allocate((BAND_ROWS, LANES), np.float32),
        weights=allocate((BAND_ROWS * max(OPERAND_BYTES),), np.uint8),
        tallies=allocate((2, arch.head_groups + EXTRA_PLANES, rows, LANES), np.float32),
        codes=allocate((VECTOR_BYTES,), np.uint8),
    )
