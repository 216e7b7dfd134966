"""Compiled work on one row of logits. None of it sorts the vocabulary."""

import math
from typing import Any

import numpy as np

from octavo.simd.compiler import entry, inline, kernel
from octavo.simd.memory import at
from octavo.simd.structs import Floats, Integers, Struct
from octavo.simd.vector import (
    LANES,
    LOG2_E,
    LOWEST,
    exp2,
    keep_from,
    largest,
    load,
    next_above,
    total,
)

_LOG2_E = np.float32(LOG2_E)
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIXERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Row(Struct):
    groups: int
    values: Floats  # [groups, 64], with at least one minus infinity as padding
    maxima: Floats  # of each group, which let most groups be skipped
    heap: Integers  # of token ids
    margin: Floats  # [1] of the latest draw


@entry
def copy_finite(row: Row, source: Floats, count: int) -> int:
    """Returns whether every value was finite."""
    finite, values = True, row.values
    for token in range(count):
        values[token] = source[token]
        finite &= abs(source[token]) < np.float32(np.inf)
    return finite


@entry
def apply_mask(row: Row, allowed: Integers, words: int) -> None:
    """`allowed` has a bit for each token."""
    values = row.values
    for word in range(min(words, row.groups * LANES // 32)):
        bits = allowed[word]
        if bits != -1:
            for bit in range(32):
                values[32 * word + bit] = values[32 * word + bit] if bits >> bit & 1 else -np.inf


@kernel
def _find_maxima(row: Row) -> Any:
    best, values, maxima = LOWEST, row.values, row.maxima
    for group in range(row.groups):
        maxima[group] = largest(load(at(values, group * LANES)))
        best = max(best, maxima[group])
    return best


@kernel
def _mass_from(row: Row, best: Any, slope: Any, floor: Any) -> Any:
    """Of the tokens that reach `floor`, where the best has a mass of one."""
    mass = 0.0
    for group in range(row.groups):
        if row.maxima[group] >= floor:
            kept = keep_from(load(at(row.values, group * LANES)), floor, -np.inf)
            mass += total(exp2((kept - best) * slope))
    return mass


@inline
def _is_worse(values: Floats, token: Any, other: Any) -> Any:
    return values[token] < values[other] or (values[token] == values[other] and token > other)


@kernel
def _sink(row: Row, count: int, token: Any) -> None:
    """Replace the root of a heap that has its worst token on top."""
    place, heap, values = 0, row.heap, row.values
    while 2 * place + 1 < count:
        child = 2 * place + 1
        if child + 1 < count and _is_worse(values, heap[child + 1], heap[child]):
            child += 1
        if not _is_worse(values, heap[child], token):
            break
        heap[place], place = heap[child], child
    heap[place] = token


@kernel
def _keep_best(row: Row, count: int) -> Any:
    """Fill the heap with the best `count` tokens, and return the worst of their values."""
    heap, values = row.heap, row.values
    for place in range(count):
        heap[place] = row.groups * LANES - 1  # padding, so worse than any token
    floor = np.float32(-np.inf)
    for group in range(row.groups):
        if row.maxima[group] > floor:
            for token in range(group * LANES, (group + 1) * LANES):
                if values[token] > floor:
                    _sink(row, count, token)
                    floor = values[heap[0]]
    return floor


@entry
def rank(row: Row, count: int) -> float:
    """Put the best `count` tokens in the heap, in order. Returns the log of softmax's divisor."""
    best = _find_maxima(row)
    if count:
        _keep_best(row, count)
    for left in range(count - 1, 0, -1):
        worst = row.heap[0]
        _sink(row, left, np.int64(row.heap[left]))
        row.heap[left] = worst
    divisor: float = best + math.log(_mass_from(row, best, _LOG2_E, LOWEST))
    return divisor


@inline
def _mix(state: Any) -> Any:
    """SplitMix64's step."""
    state += GOLDEN
    state = (state ^ state >> np.uint64(30)) * MIXERS[0]
    state = (state ^ state >> np.uint64(27)) * MIXERS[1]
    return state ^ state >> np.uint64(31)


@kernel
def _gumbel_max(row: Row, best: Any, slope: Any, floor: Any, state: Any) -> Any:
    """A fair draw from the tokens that reach `floor`, which also sets the margin.

    Each token's exponential noise is divided by its mass, and the least quotient wins.
    """
    winner, first, second, values = 0, np.inf, np.inf, row.values
    for group in range(row.groups):
        if row.maxima[group] >= floor:
            # A quotient is at least its uniform number over the group's best mass: most lose here.
            heaviest = math.exp((row.maxima[group] - best) * slope)
            for token in range(group * LANES, (group + 1) * LANES):
                if values[token] >= floor:
                    bits = _mix(state + np.uint64(token) * GOLDEN) >> np.uint64(12)
                    uniform = (np.int64(bits) + 0.5) * 2.0**-52
                    if uniform < second * heaviest:
                        quotient = -math.log1p(-uniform) * math.exp((best - values[token]) * slope)
                        second = min(second, max(first, quotient))
                        if quotient < first:
                            winner, first = token, quotient
    row.margin[0] = math.log(second / first)
    return winner


@entry
def draw(
    row: Row, temperature: float, top_k: int, top_p: float, min_p: float, seed: int, position: int
) -> int:
    """A token. Its margin is how far its logit could fall, over the temperature, and still win.

    Each token's noise depends only on `seed` and `position`. So the result is repeatable, and a
    draft model with similar logits tends to draw the same token.
    """
    best = _find_maxima(row)
    if temperature == 0:
        row.margin[0] = best - _keep_best(row, 2)
        return int(row.heap[1])
    floor = np.float32(best + temperature * math.log(max(min_p, 1e-18)))
    if top_k:
        floor = max(floor, _keep_best(row, top_k))
    slope = np.float32(_LOG2_E / temperature)
    state = _mix(_mix(np.uint64(seed)) + np.uint64(position))
    nucleus = top_p * _mass_from(row, best, slope, floor) if top_p < 1 else np.inf
    # Rejection stands in for a sort: a token is in the nucleus if those above it hold under top_p.
    # If it is not, neither is any token below it, and the draw is made again without them.
    while True:
        token = _gumbel_max(row, best, 1 / temperature, floor, state)
        floor = next_above(row.values[token])
        mass = _mass_from(row, best, slope, floor) if top_p < 1 else 0.0
        if mass < nucleus or mass == 0:
            return int(token)
