"""A matrix as a quantized file holds it. Every low-bit format comes down to this one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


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

    def decode(self) -> Array:
        """float32 [outputs, inputs]"""
        values = self.levels.astype(np.float32)[self.codes].reshape(*self.scales.shape, -1)
        values *= self.scales[..., None]
        if self.offsets is not None:
            values += self.offsets[..., None]
        values = values.reshape(self.shape)
        return values if self.input_order is None else values[:, np.argsort(self.input_order)]


def even_levels(bits: int) -> Array:
    """Code minus half the number of codes: -8 to 7 for four bits."""
    return (np.arange(2**bits) - 2 ** (bits - 1)).astype(np.int8)


def decoded(values: Array | Quantized) -> Array:
    return values.decode() if isinstance(values, Quantized) else values
