"""Non-linear functions of a vector."""

import math

from octavo.simd.compiler import inline
from octavo.simd.vector import LOG2_E, Vector, exp2

_SILU, _GELU_TANH = range(2)
ACTIVATIONS = {"silu": _SILU, "gelu_tanh": _GELU_TANH}
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def activate(x: Vector, activation: int) -> Vector:
    """SiLU, or GELU in its tanh form: both are x times a sigmoid."""
    inner = x if activation == _SILU else x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)
    return x / (exp2(inner * -LOG2_E) + 1.0)


@inline
def soft_cap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return cap - (2 * cap) / (exp2(x * (2 * LOG2_E / cap)) + 1.0)
