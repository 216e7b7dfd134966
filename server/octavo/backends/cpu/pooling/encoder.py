"""The `cpu` back end's `Encoder`."""

import itertools
from dataclasses import dataclass

import numpy as np

from octavo.backends.cpu.pooling.lower import LoweredEncoder, Norms
from octavo.backends.cpu.program import Workspace
from octavo.backends.cpu.weights import Weights
from octavo.engine.interfaces import Batch
from octavo.engine.pooling import Vectors
from octavo.models.formats.tensors import Array
from octavo.models.pooler import Pooler
from octavo.models.spec import ModelSpec
from octavo.protocol.messages import Text


@dataclass(frozen=True)
class Unquantized:
    """The small tensors, which stay in float32."""

    norms: Norms
    pooler: Pooler
    positions: Array | None = None  # [token types, positions, groups, 64]


def pack(texts: list[Text], pooler: Pooler | None = None) -> Batch:
    """End to end. The rows that the pooler reads count as those that need logits."""
    lengths = [len(text.token_ids) for text in texts]
    starts = np.array([0, *itertools.accumulate(lengths)], np.int32)
    token_ids = np.array([*itertools.chain(*(text.token_ids for text in texts))], np.int32)
    rows = np.arange(len(token_ids), dtype=np.int32)
    only = [n for text in texts if pooler and (n := pooler.only_token(text)) is not None]
    needed = starts[:-1] + np.array(only, np.int32) if only else rows
    no_blocks = np.zeros_like(starts)
    return Batch(
        token_ids, rows - starts[:-1].repeat(lengths), starts, no_blocks, no_blocks, needed
    )


def embed(
    spec: ModelSpec, weights: Weights, table: Array | None, texts: list[Text], batch: Batch
) -> Array:
    """With what the `table` of positions adds."""
    rows = weights.embed(batch.token_ids)
    if table is None or not spec.positions:
        return rows
    padding_id = spec.positions.padding_id
    for text, start, end in zip(texts, batch.token_starts, batch.token_starts[1:], strict=False):
        own, first = rows[start:end], end - start - text.second_tokens
        if padding_id is None:
            own[:first] += table[0, :first]
            if text.second_tokens:
                own[first:] += table[-1, first : len(own)]
        else:
            is_real = batch.token_ids[start:end] != padding_id
            own += table[0, padding_id + is_real * is_real.cumsum()]
    return rows


def pool(spec: ModelSpec, pooler: Pooler, texts: list[Text], states: Array) -> list[Vectors]:
    ends = itertools.accumulate(len(text.token_ids) for text in texts)
    return [
        pooler.pool(text, states[end - len(text.token_ids) : end, : spec.hidden_size])
        for text, end in zip(texts, ends, strict=True)
    ]


class CpuEncoder:
    def __init__(
        self, spec: ModelSpec, weights: Weights, small: Unquantized, workspace: Workspace
    ) -> None:
        self._spec, self._weights, self._small, self._workspace = spec, weights, small, workspace
        stages = [*zip(spec.stages, weights.stages, strict=True)]
        self._model = LoweredEncoder(workspace, spec.hidden_size, stages, small.norms)

    def forward(self, texts: list[Text]) -> list[Vectors]:
        spec, small = self._spec, self._small
        batch = pack(texts, small.pooler)
        rows = embed(spec, self._weights, small.positions, texts, batch)
        self._model.residual[: len(rows)] = rows
        return pool(spec, small.pooler, texts, self._model.run(batch))

    def shutdown(self) -> None:
        self._workspace.team.close()
