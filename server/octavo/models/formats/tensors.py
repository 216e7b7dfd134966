"""What a format offers: tensors by name."""

from collections.abc import Collection
from typing import Any, Protocol

import numpy.typing as npt

Array = npt.NDArray[Any]


class Tensors(Protocol):
    @property
    def names(self) -> Collection[str]:
        """Of the tensors that bear on the model's output."""

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, index: int | None = None) -> Array:
        """As floats of any width: all of it, or one `index` of its first axis."""
