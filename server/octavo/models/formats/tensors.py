"""What a format offers: tensors by name."""

from collections.abc import Collection
from typing import Protocol

from octavo.models.formats.quantized import Array as Array
from octavo.models.formats.quantized import Quantized


class Tensors(Protocol):
    @property
    def names(self) -> Collection[str]:
        """Of the tensors that bear on the model's output."""

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, index: int | None = None) -> Array | Quantized:
        """All of it, or one `index` of its first axis: floats of any width, or a matrix's codes."""
