"""A softmax's running state for some rows: float32 [head groups + 2, rows, 64].

The planes are the weighted sums of the values, then the weights' totals (not yet summed over
lanes), then in each row's first lane the peak that all of them are relative to. No score is
above it.
"""

from typing import Any

import numpy as np

from octavo.backends.cpu.kernels.layout import Floats
from octavo.simd.compiler import inline, kernel
from octavo.simd.memory import at
from octavo.simd.vector import exp2, load, splat, store, total

EXTRA_PLANES = 2
_HIDDEN = np.float32(-1e30)


@inline
def totals_at(tally: Floats, row: int) -> int:
    address: int = at(tally, len(tally) - EXTRA_PLANES, row)
    return address


@inline
def peak_of(tally: Floats, row: int) -> Any:
    return tally[len(tally) - 1, np.uint64(row), 0]  # unsigned, or numba would allow for negatives


@kernel
def clear(tally: Floats, rows: int) -> None:
    for row in range(rows):
        tally[-1, row, 0] = _HIDDEN
        for plane in range(len(tally) - 1):
            store(at(tally, plane, row), splat(0))


@inline
def raise_peak(tally: Floats, row: int, peak: float) -> None:
    if peak > peak_of(tally, row):
        decay = exp2(splat(peak_of(tally, row) - peak))
        tally[-1, row, 0] = peak
        for plane in range(len(tally) - 1):
            store(at(tally, plane, row), load(at(tally, plane, row)) * decay)


@kernel
def merge(whole: Floats, part: Floats, rows: int) -> None:
    for row in range(rows):
        if total(load(totals_at(part, row))) != 0:  # else the row saw none of that segment
            raise_peak(whole, row, peak_of(part, row))
            share = exp2(splat(peak_of(part, row) - peak_of(whole, row)))
            for plane in range(len(whole) - 1):
                target = at(whole, plane, row)
                store(target, load(target) + load(at(part, plane, row)) * share)
