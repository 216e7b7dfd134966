"""Tensors that are made from others when they are read."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from octavo.models.formats.quantized import Array, Quantized, concatenate, decoded, reorder_inputs
from octavo.models.formats.tensors import Tensors


@dataclass(frozen=True)
class View:
    """A tensor, or one for each expert. `read` then takes an expert's number, and else None."""

    shape: tuple[int, ...]
    read: Callable[[int | None], Array | Quantized]
    experts: int = 0

    def rows(self, order: Array) -> "View":
        if not len(order) or order.max() >= self.shape[0]:
            raise ValueError(f"a tensor of shape {self.shape} has too few rows")
        return View((len(order), *self.shape[1:]), lambda n: self.read(n)[order], self.experts)

    def columns(self, order: Array) -> "View":
        if len(order) != self.shape[-1]:
            raise ValueError(f"a tensor of shape {self.shape} should have {len(order)} columns")
        return replace(self, read=lambda n: reorder_inputs(self.read(n), order))

    def split(self, *sizes: int) -> list["View"]:
        """Into runs of that many rows, and then the rest."""
        return [*map(self.rows, np.split(np.arange(self.shape[0]), np.cumsum(sizes)))]

    def map(self, change: Callable[[Array], Array]) -> "View":
        return replace(self, read=lambda n: change(decoded(self.read(n))))

    def reshape(self, *shape: int) -> "View":
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"a tensor of shape {self.shape} should have shape {shape}")
        if shape == self.shape:
            return self
        return replace(self.map(lambda values: values.reshape(shape)), shape=shape)

    def expert(self, number: int) -> "View":
        return View(self.shape, lambda _: self.read(number))

    def then(self, other: "View") -> "View":
        """The rows of both."""
        if (self.shape[1:], self.experts) != (other.shape[1:], other.experts):
            raise ValueError(f"tensors of shapes {self.shape} and {other.shape} belong together")
        shape = self.shape[0] + other.shape[0], *self.shape[1:]
        return View(shape, lambda n: concatenate([self.read(n), other.read(n)]), self.experts)


class Views:
    """In front of the `stored` tensors, apart from those that are `used_up`."""

    def __init__(
        self, views: dict[str, View], stored: Tensors | None = None, used_up: Iterable[str] = ()
    ) -> None:
        rest = set(stored.names if stored else ()) - set(used_up)
        self.own, self._stored, self.names = views, stored, views.keys() | rest

    def shape(self, name: str) -> tuple[int, ...]:
        if self._stored and name not in self.own:
            return self._stored.shape(name)
        view = self.own[name]
        return (view.experts, *view.shape) if view.experts else view.shape

    def read(self, name: str, index: int | None = None) -> Array | Quantized:
        if self._stored and name not in self.own:
            return self._stored.read(name, index)
        return self.own[name].read(index)
