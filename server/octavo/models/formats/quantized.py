"""A matrix as a quantized file holds it. Every low-bit format comes down to this one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

E2M1_LEVELS = np.array(
    [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8
)  # doubled
_SLICE_VALUES = 1 << 16  # decoded at a time, which stay in the CPU's cache


@dataclass(frozen=True)
class Quantized:
    """scales * levels[codes] + offsets. Groups of successive columns share the first and last."""

    codes: Array  # uint8 [outputs, inputs]
    levels: Array  # int8 [2 ** bits]
    scales: Array  # float32 [outputs, groups]; they may be negative or zero
    offsets: Array | None = None  # float32 [outputs, groups]
    input_order: Array | None = None  # the input that each column multiplies, if not its own

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def group_size(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    def __getitem__(self, outputs: slice | Array) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets[outputs]
        return replace(
            self, codes=self.codes[outputs], scales=self.scales[outputs], offsets=offsets
        )

    def decode(self, dtype: npt.DTypeLike = np.float32) -> Array:
        """[outputs, inputs]"""
        result, levels = np.empty(self.shape, dtype), self.levels.astype(np.float32)
        columns = slice(None) if self.input_order is None else self.input_order
        rows = max(1, _SLICE_VALUES // self.shape[1])
        for first in range(0, len(result), rows):
            part = self[first : first + rows]
            values = levels.take(part.codes).reshape(*part.scales.shape, -1)
            with np.errstate(invalid="ignore", over="ignore"):  # the accuracy check reports NaN
                values *= part.scales[..., None]
                if part.offsets is not None:
                    values += part.offsets[..., None]
            result[first : first + rows, columns] = values.reshape(part.shape)
        return result


def decoded(values: Array | Quantized, dtype: npt.DTypeLike = np.float32) -> Array:
    if isinstance(values, Quantized):
        return values.decode(dtype)
    return values.astype(dtype, copy=False)


def concatenate(parts: list[Array | Quantized]) -> Array | Quantized:
    """The rows of all. They stay codes if they are of one format."""
    coded = [part for part in parts if isinstance(part, Quantized) and part.input_order is None]
    formats = {(x.levels.tobytes(), x.group_size, x.offsets is None) for x in coded}
    if len(coded) < len(parts) or len(formats) > 1:
        return np.concatenate([decoded(part) for part in parts])
    offsets = [part.offsets for part in coded if part.offsets is not None]
    return Quantized(
        np.concatenate([part.codes for part in coded]),
        coded[0].levels,
        np.concatenate([part.scales for part in coded]),
        np.concatenate(offsets) if offsets else None,
    )


def reorder_inputs(values: Array | Quantized, order: Array) -> Array | Quantized:
    """Codes stay codes if their groups stay whole."""
    if isinstance(values, Quantized) and values.input_order is None:
        groups = order.reshape(-1, values.group_size) // values.group_size
        if (groups == groups[:, :1]).all():
            offsets = None if values.offsets is None else values.offsets.take(groups[:, 0], 1)
            scales = values.scales.take(groups[:, 0], 1)
            return Quantized(values.codes.take(order, 1), values.levels, scales, offsets)
    return np.take(decoded(values), order, 1)


def even_levels(bits: int) -> Array:
    """Code minus half the number of codes: -8 to 7 for four bits."""
    return np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype=np.int8)


def e8m0_scales(exponents: Array) -> Array:
    """MXFP4's powers of two, halved to go with `E2M1_LEVELS`."""
    scales: Array = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return scales


def bit_fields(packed: Array, bits: int, run: int = 1) -> Array:
    """Unpacks each row of bytes: the lowest field of `run` bytes, then their next, and so on."""
    runs = packed.reshape(len(packed), -1, run)
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(packed), -1)
