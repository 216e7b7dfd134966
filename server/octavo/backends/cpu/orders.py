"""Reordering and padding channels, by lists of source indices in which -1 is padding."""

from collections.abc import Sequence

import numpy as np

from octavo.models.formats.tensors import Array
from octavo.simd.vector import LANES


def padded(size: int) -> Array:
    return np.pad(np.arange(size), (0, -size % LANES), constant_values=-1)


def shifted(order: Array, by: Array | int) -> Array:
    return np.where(order < 0, -1, order + by)


def runs(order: Array, starts: Sequence[int] | Array) -> Array:
    """`order` from each of the starts in turn, as for a row of heads."""
    return shifted(order, np.array(starts, int)[:, None]).ravel()


def alternating(*orders: Array) -> Array:
    """A panel of each in turn."""
    return np.stack(orders).reshape(len(orders), -1, LANES).swapaxes(0, 1).ravel()


def gather(values: Array, order: Array, axis: int = 0) -> Array:
    if np.array_equal(order, np.arange(values.shape[axis])):
        return values
    # `take` is quicker along other axes, but first copies the whole of a transposed array.
    picked = values.take(order, axis) if axis else values[order]
    picked.swapaxes(0, axis)[order < 0] = 0
    return picked
