"""A `LayerInput`'s second factor. It depends only on the token, so it is worked out for all."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from octavo.backends.cpu.orders import gather, padded
from octavo.models.formats.tensors import Array
from octavo.models.spec import LayerInput, Linear

if TYPE_CHECKING:  # serving does without ml_dtypes
    from octavo.models.formats.checkpoint import Checkpoint

_TOKENS_AT_A_TIME = 1024


def layer_input_table(spec: LayerInput, stored: "Checkpoint") -> Array:
    """bfloat16 bits [tokens, padded width]"""
    size = spec.mlp.down.inputs
    own = slice(spec.layer * size, (spec.layer + 1) * size)
    embedding, projection, table = _matrices(stored, spec.embedding, spec.projection, spec.table)
    projection, weights = projection[own].astype(np.float32).T, stored.norm_weights(spec.norm, size)
    factors = np.empty((len(embedding), size), table.dtype)
    for first in range(0, len(factors), _TOKENS_AT_A_TIME):
        tokens = slice(first, first + _TOKENS_AT_A_TIME)
        x = embedding[tokens].astype(np.float32) @ projection
        x *= weights / np.sqrt(np.square(x).mean(1, keepdims=True) + spec.norm.epsilon)
        factors[tokens] = x + table[tokens, own].astype(np.float32) * spec.table_scale
    return gather(factors.view(np.uint16), padded(size), 1)


@functools.lru_cache(1)  # every layer needs the same
def _matrices(stored: "Checkpoint", *linears: Linear) -> list[Array]:
    return [stored.matrix(linear) for linear in linears]
