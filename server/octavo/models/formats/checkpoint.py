"""Reads the matrices and norms that a `ModelSpec` names, whatever format holds them."""

import ml_dtypes
import numpy as np

from octavo.diagnostics.errors import OctavoError, UnsupportedModel
from octavo.models.formats.quantized import Quantized, decoded
from octavo.models.formats.tensors import Array, Tensors
from octavo.models.spec import Linear, RmsNorm
from octavo.models.wrappers import is_needed_for_text, standard_name

Expert = tuple[int, int]  # which one, and of how many


class Checkpoint:
    def __init__(self, tensors: Tensors, label: str = "The checkpoint") -> None:
        self._tensors, self._unread, self._label = tensors, set(tensors.names), label
        self._names = {standard_name(x): x for x in tensors.names if is_needed_for_text(x)}

    def matrix(self, linear: Linear, expert: Expert | None = None) -> Array:
        """bfloat16 [outputs, inputs]"""
        parts = self.parts(linear, expert)
        dense = [decoded(part, ml_dtypes.bfloat16) for part in parts]
        return np.concatenate(dense) if len(dense) > 1 else dense[0]

    def parts(self, linear: Linear, expert: Expert | None = None) -> list[Array | Quantized]:
        """The matrix's runs of outputs, as stored. Each may have a format of its own."""
        linear = self._stored(linear)
        turn = -1 if linear.is_transposed else 1
        parts = [
            self._read(module, "weight", (outputs, linear.inputs)[::turn], expert)
            for module, outputs in linear.parts
        ]
        return [np.transpose(decoded(part)) for part in parts] if linear.is_transposed else parts

    def is_one(self, first: Linear, second: Linear) -> bool:
        """Whether both are read from the same tensors, as a tied head and embedding table are."""
        return self._stored(first).parts == self._stored(second).parts

    def bias(self, linear: Linear, expert: Expert | None = None) -> Array | None:
        """float32 [outputs]"""
        parts = self._stored(linear).parts
        if not any(self._find(module.format(expert=0), "bias") for module, _ in parts):
            return None
        biases = [self._read(module, "bias", (outputs,), expert) for module, outputs in parts]
        return np.concatenate([*map(decoded, biases)])

    def norm_weights(self, norm: RmsNorm, size: int) -> Array:
        """float32 [size]"""
        weights = self.tensor(norm.name, size) if norm.name else np.ones(size, np.float32)
        return (weights + norm.offset) * norm.scale

    def tensor(self, name: str, *shape: int) -> Array:
        """In float32: a module's weight, or a bare parameter."""
        return decoded(self._read(name, "weight", shape))

    def check_all_read(self, unused: tuple[str, ...] = ()) -> None:
        """Apart from `unused` modules, and whole ones beside the model, such as a value head."""
        unread = {name for name, stored in self._names.items() if stored in self._unread}
        modules = {name.partition(".")[0] for name in self._names.keys() - unread}
        unread = {name for name in unread if not name.startswith(unused)}
        if inside := [name for name in unread if name.partition(".")[0] in modules]:
            raise UnsupportedModel(f"the cpu back end has no use for the tensor {min(inside)}")

    def _stored(self, linear: Linear) -> Linear:
        choice: Linear | None = linear
        while choice and not self._find(choice.parts[0][0].format(expert=0), "weight"):
            choice = choice.otherwise
        return choice or linear

    def _find(self, module: str, kind: str) -> str | None:
        """A bare parameter has no ".weight", and a model saved without its head no "model."."""
        names = [f"{module}.{kind}", module if kind == "weight" else f"{module}_{kind}"]
        names += [name.removeprefix("model.") for name in names]
        return next((self._names[name] for name in names if name in self._names), None)

    def _read(
        self, module: str, kind: str, shape: tuple[int, ...], expert: Expert | None = None
    ) -> Array | Quantized:
        index = None
        if expert and "{expert}" in module:
            module = module.format(expert=expert[0])
        elif expert:
            index, shape = expert[0], (expert[1], *shape)
        if not (name := self._find(module, kind)):
            raise OctavoError(f"{self._label} has no tensor {module}.{kind}.")
        if (stored := self._tensors.shape(name)) != shape:
            raise OctavoError(
                f"{self._label} has {name} in shape {stored}; its config implies {shape}."
            )
        self._unread.discard(name)
        return self._tensors.read(name, index)
