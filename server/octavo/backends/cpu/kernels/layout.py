"""The data that kernels work on. Every width is padded to whole groups of 64."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Integers = npt.NDArray[np.int32]
Bytes = npt.NDArray[np.uint8]
Records = npt.NDArray[np.void]
Record = Any

# Number formats of the matrix product.
INT8, INT16, BFLOAT16 = range(3)
# Cache formats. The first two carry a scale per token and head.
CACHE_E4M3, CACHE_INT8, CACHE_E5M2, CACHE_BFLOAT16 = range(4)
# A layer's matrices, in order. The LM head follows the last layer's.
QKV, OUTPUT, GATE_UP, DOWN = range(4)
MATRICES_PER_LAYER = 4

BLOCK_TOKENS = 16
CHUNK_ROWS = 48  # rows in a matrix task: their sums stay in the first-level cache
ATTENTION_ROWS = 96  # rows in an attention task, unless one token has more query heads
SEGMENT_TOKENS = 512  # of the cache: the least that an attention task can be given

MATRIX = np.dtype(
    [
        ("format", np.int64),
        ("groups", np.int64),  # of inputs
        ("panels", np.int64),  # of outputs
        # The rest are addresses in memory, or offsets in the packed file. Zero means absent.
        ("weights", np.int64),  # [panels, strips, groups, steps] lines, as in simd.tiles
        ("input_gains", np.int64),  # float32 per input: norm weights and smoothing
        ("scales", np.int64),  # float32 per output
        ("biases", np.int64),  # float32 per output
        ("output_gains", np.int64),  # float32 per output, of a norm on each head (QKV) or on all
    ]
)
ADDRESS_FIELDS = ("weights", "input_gains", "scales", "biases", "output_gains")

LAYER = np.dtype(
    [
        ("cache_format", np.int64),
        ("cache_offset", np.int64),  # of this layer's pages in a block
        ("page_bytes", np.int64),  # a page is one head's part of a block
        ("window", np.int64),  # tokens that a query sees, itself included
        ("rope", np.int64),  # which of the step's rotations
    ]
)

SHAPE = np.dtype(
    [
        ("hidden_size", np.int64),  # unpadded, for norms
        ("head_size", np.int64),  # likewise
        ("head_groups", np.int64),
        ("kv_heads", np.int64),
        ("queries_per_kv", np.int64),
        ("gelu", np.int64),  # or else SiLU
        ("norm_epsilon", np.float32),
        ("score_scale", np.float32),
        ("score_cap", np.float32),  # zero means none
        ("logit_cap", np.float32),
    ]
)

# Some tokens of one sequence against some of its segments. With a KV head, that is a task.
ATTENTION_RUN = np.dtype(
    [
        ("first_row", np.int64),
        ("tokens", np.int64),
        ("segments", np.int64),  # up to the last token
        # Where a sequence's segments are separate tasks: which this is, and its tally. Else -1.
        ("segment", np.int64),
        ("tally", np.int64),
    ]
)


class Decoder(NamedTuple):
    shape: Records  # [1] SHAPE
    layers: Records  # [layers] LAYER
    matrices: Records  # [layers * MATRICES_PER_LAYER + 1] MATRIX
    cache: Bytes  # [blocks, block bytes]


class Step(NamedTuple):
    """One forward pass: what to compute, and the buffers that all threads share."""

    positions: Integers  # [rows]
    table_starts: Integers  # [rows] where the row's sequence starts in `block_ids`
    block_ids: Integers
    logit_rows: Integers
    logits_before: Integers  # [rows + 1] how many of the earlier rows are among those
    attention_runs: Records  # [runs] ATTENTION_RUN
    tallies: Floats  # [split runs, kv heads] tallies
    arrivals: npt.NDArray[np.int64]  # [layers, split runs, kv heads] segments done, at the first
    rotations: Floats  # [rows, ropes, 2, head groups, 64] cosines and signed sines
    residual: Floats  # [rows, groups, 64]
    branch: Floats  # [rows, groups, 64] what attention or the MLP adds to the residual
    queries: Bytes  # operands [kv heads, head groups, rows * queries per kv]
    operands: Bytes  # [MATRICES_PER_LAYER + 1, bytes] each matrix's operands [groups, rows]
    logits: Floats  # [logit rows, panels, 64]
    progress: npt.NDArray[np.int64]  # [phases, queues + 1, 8] tasks claimed, then finished


class Scratch(NamedTuple):
    """One thread's own buffers."""

    sums: Floats  # [max(2, head groups), CHUNK_ROWS, 64]
    keys: Bytes  # [head groups] panels
    values: Bytes  # [head groups] panels
    cache_scales: Floats  # [2, 64] of the keys and values in those panels
    scores: Floats  # [rows, 64]
    weights: Bytes  # [rows] operands
    tallies: Floats  # [2] of all segments so far, and of the one in hand: see `tally`
    codes: Bytes  # one vector in a cache format
