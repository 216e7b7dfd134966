"""AMX's instructions in software.

Each thread has its own registers, which exist only between LDTILECFG and TILERELEASE. Where the
processor would raise #UD or #GP, the process aborts.
"""

import ctypes

import numba
import numpy as np
from llvmlite import ir
from numba import types

from octavo.simd.llvm import I8, I64, address, primitive

_CONFIG, _ROWS, _BYTES, _TILES = 64, 16, 64, 8
_libc, _word = ctypes.CDLL(None), ctypes.c_int64


def _from_libc(name, arguments):
    return ctypes.CFUNCTYPE(_word, *[_word] * arguments)((name, _libc))


_get, _set = _from_libc("pthread_getspecific", 1), _from_libc("pthread_setspecific", 2)
_calloc, _free, _abort = _from_libc("calloc", 2), _from_libc("free", 1), _from_libc("abort", 0)
_libc.pthread_key_create(ctypes.byref(_key := _word()), None)
_KEY = _key.value
_instruction = numba.cfunc("void(int64, int64, int64)")


@primitive(types.CPointer(types.uint8), address)
def _pointer(b, place):
    return b.inttoptr(place, I8.as_pointer())


@numba.njit
def _memory(place, size):
    return numba.carray(_pointer(place), size)


@numba.njit
def _require(condition):
    if not condition:
        _abort()


@numba.njit
def _tile(number):
    """Its bytes, and the rows and bytes a row that are configured."""
    state = _get(_KEY)
    _require(state != 0)
    config, start = _memory(state, _CONFIG), state + _CONFIG + number * _ROWS * _BYTES
    rows, size = config[48 + number], config[16 + 2 * number] + 256 * config[17 + 2 * number]
    _require(0 < rows <= _ROWS and 0 < size <= _BYTES)
    return _memory(start, _ROWS * _BYTES), np.int64(rows), np.int64(size)


@_instruction
def ldtilecfg(source, _, __):
    config = _memory(source, _CONFIG)
    _require(
        config[0] == 1 and not (config[1:16].any() or config[32:48].any() or config[56:].any())
    )
    _free(_get(_KEY))
    _set(_KEY, _calloc(_CONFIG + _TILES * _ROWS * _BYTES, 1))
    _memory(_get(_KEY), _CONFIG)[:] = config


@_instruction
def tilerelease(_, __, ___):
    _free(_get(_KEY))
    _set(_KEY, 0)


@_instruction
def tilezero(number, _, __):
    _tile(number)[0][:] = 0


@_instruction
def tileloadd64(number, start, stride):
    tile, rows, size = _tile(number)
    tile[:] = 0
    for row in range(rows):
        target, source = tile[row * _BYTES :], _memory(start + row * stride, size)
        for n in range(size):
            target[n] = source[n]


@_instruction
def tilestored64(number, start, stride):
    tile, rows, size = _tile(number)
    for row in range(rows):
        source, target = tile[row * _BYTES :], _memory(start + row * stride, size)
        for n in range(size):
            target[n] = source[n]


@_instruction
def tdpbsud(target, first, second):
    """Signed bytes of the first by unsigned ones of the second, four to a sum."""
    sums, rows, size = _tile(target)
    signed, own_rows, depth = _tile(first)
    unsigned, steps, own_size = _tile(second)
    _require(target != first != second != target)
    _require(rows == own_rows and size == own_size and depth == 4 * steps)
    for m in range(rows):
        line = sums[m * _BYTES : (m + 1) * _BYTES].view(np.int32)
        for k in range(steps):
            x, y = signed[m * _BYTES + 4 * k :], unsigned[k * _BYTES :]
            a, b, c, d = np.int8(x[0]), np.int8(x[1]), np.int8(x[2]), np.int8(x[3])
            for n in range(size // 4):
                line[n] += a * y[4 * n] + b * y[4 * n + 1] + c * y[4 * n + 2] + d * y[4 * n + 3]


def _stand_in(instruction):
    def emit(b, *given):
        words = [b.ptrtoint(x, I64) if x.type.is_pointer else b.zext(x, I64) for x in given]
        kind = ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()
        b.call(b.inttoptr(I64(instruction.address), kind), [*words, I64(0), I64(0), I64(0)][:3])

    return emit


STAND_INS = {
    instruction.__name__: _stand_in(instruction)
    for instruction in (ldtilecfg, tilerelease, tilezero, tileloadd64, tilestored64, tdpbsud)
}
