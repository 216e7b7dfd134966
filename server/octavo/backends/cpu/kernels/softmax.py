"""An online softmax's state for some rows: float32 [head groups + 2, rows, 64].

The first plane has, in each row's first lane, the maximum that all else is relative to: no score
is above it. The second has the weights' totals, not yet summed over lanes. The rest are the
weighted sums of the values.
"""

from typing import Any, NamedTuple

import numpy as np

from octavo.simd.compiler import inline, kernel
from octavo.simd.memory import load_float, store_float
from octavo.simd.vector import VECTOR_BYTES, exp2, load, splat, store, total

_MAXIMA, _TOTALS, EXTRA_PLANES = range(3)
_LOWEST = np.float32(-1e30)


class State(NamedTuple):
    start: int
    planes: int
    rows: int


@inline
def _at(state: State, plane: int, row: int) -> int:
    return state.start + (plane * state.rows + row) * VECTOR_BYTES


@inline
def state_at(states: int, index: int, groups: int, rows: int) -> State:
    planes = groups + EXTRA_PLANES
    return State(states + index * planes * rows * VECTOR_BYTES, planes, rows)


@inline
def totals_at(state: State, row: int) -> int:
    return _at(state, _TOTALS, row)


@inline
def sums_at(state: State, group: int, row: int) -> int:
    return _at(state, EXTRA_PLANES + group, row)


@inline
def maximum_of(state: State, row: int) -> Any:
    return load_float(_at(state, _MAXIMA, row))


@kernel
def clear(state: State, rows: int) -> None:
    for row in range(rows):
        store_float(_at(state, _MAXIMA, row), _LOWEST)
        for plane in range(_TOTALS, state.planes):
            store(_at(state, plane, row), splat(0))


@inline
def raise_maximum(state: State, row: int, maximum: float) -> None:
    if maximum > maximum_of(state, row):
        decay = exp2(splat(maximum_of(state, row) - maximum))
        store_float(_at(state, _MAXIMA, row), maximum)
        for plane in range(_TOTALS, state.planes):
            store(_at(state, plane, row), load(_at(state, plane, row)) * decay)


@kernel
def merge(whole: State, part: State, rows: int) -> None:
    for row in range(rows):
        if total(load(totals_at(part, row))) != 0:  # else the row saw none of that segment
            raise_maximum(whole, row, maximum_of(part, row))
            share = exp2(splat(maximum_of(part, row) - maximum_of(whole, row)))
            for plane in range(_TOTALS, whole.planes):
                target = _at(whole, plane, row)
                store(target, load(target) + load(_at(part, plane, row)) * share)
