"""A small matrix product in float32, for recurrent states, which cannot afford rounding."""

from typing import Any

from octavo.simd.compiler import kernel
from octavo.simd.memory import LINE_BYTES, load_float, prefetch
from octavo.simd.target import TARGET
from octavo.simd.vector import VECTOR_BYTES, add_product, load, splat, store

# Eight registers of sums keep the multipliers busy. That is one vector, or two of AVX-512's.
_IN_PAIRS = TARGET.lanes > 8

Factors = tuple[int, int, int]  # the first's address, and the bytes between rows and between terms


@kernel
def combine(
    target: int,
    rows: int,
    source: int,
    scale: Any,
    factors: Factors,
    vectors: int,
    terms: int,
    later: int,
) -> None:
    """target[row] = source[row] * scale + the sum of factors[row, term] * vectors[term].

    Unless `later` is zero, the first row prefetches from there half as many bytes as it reads.
    """
    start, row_bytes, term_bytes = factors
    row = 0
    while row < rows:
        own, place = start + row * row_bytes, row * VECTOR_BYTES
        x = load(source + place) * scale
        if _IN_PAIRS and row + 1 < rows:
            y = load(source + place + VECTOR_BYTES) * scale
            for term in range(terms):
                vector, factor = load(vectors + term * VECTOR_BYTES), own + term * term_bytes
                x = add_product(vector, splat(load_float(factor)), x)
                y = add_product(vector, splat(load_float(factor + row_bytes)), y)
            store(target + place + VECTOR_BYTES, y)
            row += 1
        else:
            for term in range(terms):
                if later:
                    prefetch(later + 2 * term * LINE_BYTES)
                    prefetch(later + (2 * term + 1) * LINE_BYTES)
                weight = splat(load_float(own + term * term_bytes))
                x = add_product(load(vectors + term * VECTOR_BYTES), weight, x)
        store(target + place, x)
        row, later = row + 1, 0
