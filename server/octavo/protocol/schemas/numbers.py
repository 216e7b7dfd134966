"""Bounds on numbers, within what llguidance can write: it reads each as a float, then an int64."""

import math
from decimal import Decimal
from typing import Any

from octavo.protocol.schemas.strings import Unenforceable

_EXACT = 2**53
_INT64_MAX = 2**63 - 1
_LARGEST = 2**63 - 1024  # the float below 2**63
_SMALLEST = 1e-30
_LARGEST_DIVISOR = 100_000  # each remainder is a state of the lexer


def upper_bound(bound: float, is_integer: bool) -> float:
    """The nearest that admits nothing more."""
    if is_integer and bound >= _INT64_MAX:
        return _INT64_MAX  # rounded up as a float, and down again as an int64
    return -lower_bound(-bound, is_integer)


def lower_bound(bound: float, is_integer: bool) -> float:
    if bound > _LARGEST:
        raise Unenforceable
    if 0 < abs(bound) < _SMALLEST:
        return _SMALLEST if bound > 0 else 0
    if abs(bound) <= _EXACT:
        return bound
    rounded = float(max(bound, -_LARGEST))
    # A fraction's bound is read from the float's shortest spelling, and not from its value.
    read = rounded if is_integer else Decimal(repr(rounded))
    return int(rounded if read >= bound else math.nextafter(rounded, math.inf))


def is_writable(value: Any) -> bool:
    """For a value of an `enum`."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return True
    return not value or _SMALLEST <= abs(value) <= _EXACT


def is_divisor(number: float) -> bool:
    """llguidance finds the digits in this way, which can leave 0.07 with seventeen."""
    while number % 1:
        number *= 10
    return number <= _LARGEST_DIVISOR
