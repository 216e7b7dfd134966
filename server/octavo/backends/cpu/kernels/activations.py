"""Non-linear functions of a vector."""

import math

from octavo.simd.compiler import inline
from octavo.simd.vector import LOG2_E, Vector, absolute, exp2, maximum, minimum, splat

_SILU, _GELU_TANH, _RELU2, _CLAMPED_SILU = range(4)
ACTIVATIONS = {
    "silu": _SILU,
    "gelu_tanh": _GELU_TANH,
    "relu2": _RELU2,
    "clamped_silu": _CLAMPED_SILU,
}
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_CLAMPED_SLOPE, _CLAMP = 1.702, 7.0


@inline
def times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (exp2(of * -LOG2_E) + 1.0)


@inline
def softplus(x: Vector) -> Vector:
    """log(1 + y) is 2 atanh(y / (2 + y)), whose series converges quickly for y up to one."""
    y = exp2(absolute(x) * -LOG2_E)
    ratio, series = y / (y + 2.0), splat(0)
    for power in range(11, 0, -2):
        series = series * ratio * ratio + 2 / power
    return maximum(splat(0), x) + series * ratio


@inline
def activate(x: Vector, activation: int) -> Vector:
    if activation == _RELU2:
        return maximum(splat(0), x) * x
    inner = x
    if activation == _GELU_TANH:
        inner = x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE)
    elif activation == _CLAMPED_SILU:
        x = minimum(splat(_CLAMP), x)
        inner = x * _CLAMPED_SLOPE
    return times_sigmoid(x, inner)


@inline
def second_factor(up: Vector, activation: int) -> Vector:
    """What a gated MLP multiplies the activation by."""
    if activation == _CLAMPED_SILU:
        return maximum(splat(-_CLAMP), minimum(splat(_CLAMP), up)) + 1.0
    return up


@inline
def soft_cap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return cap - (2 * cap) / (exp2(x * (2 * LOG2_E / cap)) + 1.0)
