"""ggml's block types, taken apart into codes and scales. The `gguf` package gives only floats."""

import functools
from collections.abc import Callable

import gguf
import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from octavo.models.formats.quantized import (
    E2M1_LEVELS,
    Array,
    Quantized,
    bit_fields,
    e8m0_scales,
    even_levels,
)

FLOATS = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: ml_dtypes.bfloat16}

_IQ4_LEVELS = np.array(gguf.quants.IQ4_NL.kvalues, np.int8)


def unpack(content: bytes, kind: Type, shape: tuple[int, ...]) -> Array | Quantized:
    if kind in FLOATS:
        return np.frombuffer(content, FLOATS[kind]).reshape(shape)
    blocks = np.frombuffer(content, np.uint8).reshape(-1, GGML_QUANT_SIZES[kind][1])
    with np.errstate(invalid="ignore", over="ignore"):  # the accuracy check reports NaN
        if kind not in NARROW or len(shape) != 2:
            return gguf.dequantize(blocks, kind).reshape(shape)
        unpacked = NARROW[kind](blocks)  # with a row for each block
    codes, scales = (x.reshape(shape[0], -1) for x in (unpacked.codes, unpacked.scales))
    offsets = None if unpacked.offsets is None else unpacked.offsets.reshape(scales.shape)
    return Quantized(codes, unpacked.levels, scales, offsets)


@functools.cache
def can_unpack(kind: Type) -> bool:
    values, size = GGML_QUANT_SIZES[kind]
    try:
        unpack(bytes(size), kind, (values,))
    except NotImplementedError:
        return False
    return True


def _fields(blocks: Array, *sizes: int) -> list[Array]:
    """Of these many bytes, and then the rest."""
    return np.split(blocks, np.cumsum(sizes), axis=1)


def _half(field: Array) -> Array:
    return field.view(np.float16).astype(np.float32)


def _from_zero(codes: Array, bits: int, scales: Array, minimums: Array) -> Quantized:
    """scales * codes + minimums"""
    return Quantized(codes, even_levels(bits), scales, minimums + scales * 2 ** (bits - 1))


def _five_bits(high: Array, low: Array) -> Array:
    codes: Array = bit_fields(low, 4, 16) | np.unpackbits(high, 1, bitorder="little") << 4
    return codes


def _q4_0(blocks: Array) -> Quantized:
    scale, codes = _fields(blocks, 2)
    return Quantized(bit_fields(codes, 4, 16), even_levels(4), _half(scale))


def _q4_1(blocks: Array) -> Quantized:
    scale, minimum, codes = _fields(blocks, 2, 2)
    return _from_zero(bit_fields(codes, 4, 16), 4, _half(scale), _half(minimum))


def _q5_0(blocks: Array) -> Quantized:
    scale, high, low = _fields(blocks, 2, 4)
    return Quantized(_five_bits(high, low), even_levels(5), _half(scale))


def _q5_1(blocks: Array) -> Quantized:
    scale, minimum, high, low = _fields(blocks, 2, 2, 4)
    return _from_zero(_five_bits(high, low), 5, _half(scale), _half(minimum))


def _q8_0(blocks: Array) -> Quantized:
    scale, signed = _fields(blocks, 2)
    return Quantized(signed ^ 128, even_levels(8), _half(scale))


def _q2_k(blocks: Array) -> Quantized:
    steps, codes, scale, minimum = _fields(blocks, 16, 64, 2)
    scales, minimums = _half(scale) * (steps & 15), -_half(minimum) * (steps >> 4)
    return _from_zero(bit_fields(codes, 2, 32), 2, scales, minimums)


def _q3_k(blocks: Array) -> Quantized:
    high, low, low_steps, high_steps, scale = _fields(blocks, 32, 64, 8, 4)
    steps = bit_fields(low_steps, 4, 8) | bit_fields(high_steps, 2, 4) << 4
    codes = bit_fields(low, 2, 32) | bit_fields(high, 1, 32) << 2
    return Quantized(codes, even_levels(3), _half(scale) * even_levels(6)[steps])


def _k_with_minimums(head: Array, codes: Array, bits: int) -> Quantized:
    scale, minimum, packed = _fields(head, 2, 2)
    steps, minimum_steps = gguf.quants.Q4_K.get_scale_min(packed)
    return _from_zero(codes, bits, _half(scale) * steps, -_half(minimum) * minimum_steps)


def _q4_k(blocks: Array) -> Quantized:
    head, codes = _fields(blocks, 16)
    return _k_with_minimums(head, bit_fields(codes, 4, 32), 4)


def _q5_k(blocks: Array) -> Quantized:
    head, high, low = _fields(blocks, 16, 32)
    return _k_with_minimums(head, bit_fields(low, 4, 32) | bit_fields(high, 1, 32) << 4, 5)


def _q6_k(blocks: Array) -> Quantized:
    low, high, steps, scale = _fields(blocks, 128, 64, 16)
    codes = bit_fields(low, 4, 64) | bit_fields(high, 2, 32) << 4
    return Quantized(codes, even_levels(6), _half(scale) * steps.view(np.int8))


def _iq4_nl(blocks: Array) -> Quantized:
    scale, codes = _fields(blocks, 2)
    return Quantized(bit_fields(codes, 4, 16), _IQ4_LEVELS, _half(scale))


def _iq4_xs(blocks: Array) -> Quantized:
    scale, high_steps, low_steps, codes = _fields(blocks, 2, 2, 4)
    steps = bit_fields(low_steps, 4) | bit_fields(high_steps, 2) << 4
    return Quantized(bit_fields(codes, 4, 16), _IQ4_LEVELS, _half(scale) * even_levels(6)[steps])


def _mxfp4(blocks: Array) -> Quantized:
    exponent, codes = _fields(blocks, 1)
    return Quantized(bit_fields(codes, 4, 16), E2M1_LEVELS, e8m0_scales(exponent))


NARROW: dict[Type, Callable[[Array], Quantized]] = {
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q8_0: _q8_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
}
