"""The order of a recurrent module's channels, and the constants of its ops."""

from typing import TYPE_CHECKING

import numpy as np

from octavo.backends.cpu.kernels.convolution import TAPS
from octavo.backends.cpu.orders import alternating, gather, padded, runs
from octavo.diagnostics.errors import UnsupportedModel
from octavo.models.formats.tensors import Array
from octavo.models.spec import Convolution, GatedDelta, Mamba2, Recurrence
from octavo.simd.vector import LANES

if TYPE_CHECKING:  # serving does without ml_dtypes
    from octavo.models.formats.checkpoint import Checkpoint


def input_order(spec: Recurrence) -> Array:
    """Of the input matrix's outputs: queries, keys, values and gates, each head padded."""
    keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size
    if isinstance(spec, Mamba2):
        gate, value, key, query = _split(1, values, values, keys, keys)
    else:
        turns = spec.key_heads if isinstance(spec, GatedDelta) and spec.is_grouped else 1
        query, key, value, gate = _split(turns, keys, keys, values, values)
    return np.concatenate([_as_heads(spec, query, key, value), _heads(gate, spec.value_size)])


def rate_order(spec: Recurrence) -> Array:
    if isinstance(spec, GatedDelta):
        kinds = _split(spec.key_heads if spec.is_grouped else 1, spec.heads, spec.heads)
        strength, decay = (_heads(kind, spec.heads) for kind in kinds)
        return alternating(decay, strength)
    return runs(padded(spec.heads), [spec.rates.outputs - spec.heads])


def rate_constants(spec: Recurrence, stored: "Checkpoint") -> Array:
    """For each 64 heads: the step's bias, the log of the decay in a unit step, and the skip."""
    biases, logs = (stored.tensor(f"{spec.name}.{x}", spec.heads) for x in ("dt_bias", "A_log"))
    has_skip = isinstance(spec, Mamba2)
    skips = stored.tensor(f"{spec.name}.D", spec.heads) if has_skip else np.zeros_like(logs)
    kinds = gather(np.stack([biases, -np.exp(logs), skips]), padded(spec.heads), 1)
    return alternating(*kinds)


def recurrence_filters(spec: Recurrence, stored: "Checkpoint") -> Array:
    keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size
    if isinstance(spec, Mamba2):
        value, key, query = _split(1, values, keys, keys)
    else:
        query, key, value = _split(1, keys, keys, values)
    return filters(spec.convolution, _as_heads(spec, query, key, value), stored)


def filters(spec: Convolution, order: Array, stored: "Checkpoint") -> Array:
    """As `convolve` takes them, for the channels in that order."""
    if spec.width > TAPS:
        raise UnsupportedModel(f"the cpu back end has no convolutions over {spec.width} tokens")
    channels = int(order.max()) + 1
    rows = np.zeros((TAPS + 1, channels), np.float32)
    rows[TAPS - spec.width : TAPS] = stored.tensor(spec.name, channels, 1, spec.width)[:, 0].T
    if spec.has_bias:
        rows[TAPS] = stored.tensor(f"{spec.name}.bias", channels)
    return alternating(*gather(rows, order, 1))


def _split(turns: int, *sizes: int) -> list[Array]:
    """The channels of each kind, where kinds of these sizes take so many turns."""
    channels = np.arange(sum(sizes)).reshape(turns, -1)
    return [part.ravel() for part in np.split(channels, np.cumsum(sizes[:-1]) // turns, 1)]


def _heads(channels: Array, size: int) -> Array:
    return np.pad(
        channels.reshape(-1, size), ((0, 0), (0, -size % LANES)), constant_values=-1
    ).ravel()


def _as_heads(spec: Recurrence, query: Array, key: Array, value: Array) -> Array:
    both = _heads(np.concatenate([query, key]), spec.key_size)
    return np.concatenate([both, _heads(value, spec.value_size)])
