"""Compiled work on one row of logits. None of it sorts the vocabulary.

A row is float32 [chunks, 64], padded with minus infinity. `peaks` holds each chunk's largest value,
which lets most chunks be skipped.
"""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.memory import at
from octavo.simd.vector import LANES, LOG2_E, exp2, keep_from, largest, load, total

Floats = npt.NDArray[np.float32]
Ids = npt.NDArray[np.int64]

_LOG2_E = np.float32(LOG2_E)
_LOWEST = np.finfo(np.float32).min
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


@entry
def copy_finite(source: Floats, target: Floats) -> bool:
    """Copies one-dimensional rows, and returns whether every value was finite."""
    finite = True
    for token in range(len(source)):
        target[token] = source[token]
        finite &= abs(source[token]) < np.float32(np.inf)
    return finite


@entry
def apply_mask(row: Floats, allowed: npt.NDArray[np.int32]) -> None:
    """`allowed` has a bit for each token of the one-dimensional row."""
    for word in range(min(len(allowed), len(row) // 32)):
        bits = allowed[word]
        if bits != -1:
            for bit in range(32):
                row[32 * word + bit] = row[32 * word + bit] if bits >> bit & 1 else -np.inf


@kernel
def _find_peaks(row: Floats, peaks: Floats) -> Any:
    peak = _LOWEST
    for chunk in range(len(row)):
        peaks[chunk] = largest(load(at(row, chunk)))
        peak = max(peak, peaks[chunk])
    return peak


@kernel
def _weigh(row: Floats, peaks: Floats, peak: Any, slope: Any, floor: Any, masses: Floats) -> Any:
    """The mass, by chunk and in all, of the tokens that reach `floor`."""
    mass = 0.0
    for chunk in range(len(row)):
        masses[chunk] = 0
        if peaks[chunk] >= floor:
            kept = keep_from(load(at(row, chunk)), floor, -np.inf)
            masses[chunk] = total(exp2((kept - peak) * slope))
            mass += masses[chunk]
    return mass


@inline
def _is_worse(row: Floats, token: Any, other: Any) -> Any:
    value, rival = row[token // LANES, token % LANES], row[other // LANES, other % LANES]
    return value < rival or (value == rival and token > other)


@kernel
def _sink(row: Floats, heap: Ids, count: int, token: Any) -> None:
    """Replace the root of a heap that has its worst token on top."""
    place = 0
    while 2 * place + 1 < count:
        child = 2 * place + 1
        if child + 1 < count and _is_worse(row, heap[child + 1], heap[child]):
            child += 1
        if not _is_worse(row, heap[child], token):
            break
        heap[place], place = heap[child], child
    heap[place] = token


@kernel
def _keep_best(row: Floats, peaks: Floats, heap: Ids, count: int) -> Any:
    """Fill the heap with the best `count` tokens, and return the worst of their values."""
    for place in range(count):
        heap[place] = len(row) * LANES - 1  # padding, so worse than any token
    floor = np.float32(-np.inf)
    for chunk in range(len(row)):
        if peaks[chunk] > floor:
            for lane in range(LANES):
                if row[chunk, lane] > floor:
                    _sink(row, heap, count, chunk * LANES + lane)
                    floor = row[heap[0] // LANES, heap[0] % LANES]
    return floor


@entry
def rank(row: Floats, peaks: Floats, masses: Floats, best: Ids, count: int) -> Any:
    """Put the best `count` tokens in `best`, in order. Returns the log of the softmax's divisor."""
    peak = _find_peaks(row, peaks)
    if count:
        _keep_best(row, peaks, best, count)
    for left in range(count - 1, 0, -1):
        worst = best[0]
        _sink(row, best, left, best[left])
        best[left] = worst
    return peak + math.log(_weigh(row, peaks, peak, _LOG2_E, _LOWEST, masses))


@inline
def _mix(state: Any) -> Any:
    """SplitMix64's step."""
    state += _GOLDEN
    state = (state ^ state >> np.uint64(30)) * _MIXERS[0]
    state = (state ^ state >> np.uint64(27)) * _MIXERS[1]
    return state ^ state >> np.uint64(31)


@kernel
def _race(row: Floats, peaks: Floats, peak: Any, slope: Any, floor: Any, state: Any) -> Any:
    """Each token that reaches `floor` takes an exponential time, at a rate of its weight. The first
    home is a fair draw. Returns it, and the runner-up's time divided by its own."""
    winner, first, second = 0, np.inf, np.inf
    for chunk in range(len(row)):
        if peaks[chunk] >= floor:
            # A time is at least its uniform number over the chunk's best rate, so most lose unseen.
            fastest = math.exp((peaks[chunk] - peak) * slope)
            for lane in range(LANES):
                if row[chunk, lane] >= floor:
                    token = chunk * LANES + lane
                    bits = _mix(state + np.uint64(token) * _GOLDEN) >> np.uint64(12)
                    uniform = (np.int64(bits) + 0.5) * 2.0**-52
                    if uniform < second * fastest:
                        time = -math.log1p(-uniform) * math.exp((peak - row[chunk, lane]) * slope)
                        second = min(second, max(first, time))
                        if time < first:
                            winner, first = token, time
    return winner, second / first


@entry
def draw(
    row: Floats,
    peaks: Floats,
    masses: Floats,
    heap: Ids,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    seed: int,
    position: int,
) -> tuple[int, float]:
    """A token, and its lead: how far its logit could fall, over the temperature, and still win.

    Each token's luck depends only on `seed` and `position`. So the result is repeatable, and a
    draft model with similar logits tends to draw the same token.
    """
    peak = _find_peaks(row, peaks)
    if temperature == 0:
        second = _keep_best(row, peaks, heap, 2)
        return int(heap[1]), float(peak - second)
    floor = np.float32(peak + temperature * math.log(max(min_p, 1e-18)))
    if top_k:
        floor = max(floor, _keep_best(row, peaks, heap, top_k))
    slope, state = (
        np.float32(_LOG2_E / temperature),
        _mix(_mix(np.uint64(seed)) + np.uint64(position)),
    )
    nucleus = top_p * _weigh(row, peaks, peak, slope, floor, masses) if top_p < 1 else np.inf
    # Rejection stands in for a sort: a token is in the nucleus if those above it hold under top_p.
    # If it is not, neither is any token below it, and the race is run again without them.
    while True:
        token, ratio = _race(row, peaks, peak, 1 / temperature, floor, state)
        floor = np.nextafter(row[token // LANES, token % LANES], np.float32(np.inf))
        mass = _weigh(row, peaks, peak, slope, floor, masses) if top_p < 1 else 0.0
        if mass < nucleus or mass == 0:
            return int(token), math.log(ratio)


ENTRIES = copy_finite, apply_mask, rank, draw
