"""From a text's last hidden states to its vector or score, in float32 and a text at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from octavo.protocol.messages import Text
from octavo.protocol.pooling import Function, Mode, Normalize

Floats = npt.NDArray[np.floating]

FUNCTIONS: dict[Function, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


@dataclass(frozen=True)
class DenseLayer:
    weights: Floats  # [outputs, inputs]
    biases: Floats | float = 0
    activation: Function = "Identity"


@dataclass(frozen=True)
class Pooler:
    modes: list[Mode]
    layers: list[DenseLayer | Normalize]

    def only_token(self, text: Text) -> int | None:
        """The one whose hidden state matters, unless all do."""
        if self.modes == ["cls"]:
            return text.unpooled
        return len(text.token_ids) - 1 if self.modes == ["lasttoken"] else None

    def pool(self, text: Text, states: Floats) -> npt.NDArray[np.float32]:
        """`states` are [tokens, hidden size]."""
        parts = [_reduce(mode, states[text.unpooled :], text.unpooled) for mode in self.modes]
        x = np.concatenate(parts, dtype=np.float32)
        for layer in self.layers:  # `vecdot`, since `@` would wake BLAS's threads to fight ours
            if isinstance(layer, DenseLayer):
                x = FUNCTIONS[layer.activation](np.vecdot(layer.weights, x) + layer.biases)
            else:
                x = x / np.maximum(np.sqrt(np.vecdot(x, x)), 1e-12)
        return x


def _reduce(mode: Mode, states: Floats, first_position: int) -> Floats:
    match mode:
        case "cls" | "lasttoken":
            pooled = states[0 if mode == "cls" else -1]
        case "max":
            pooled = states.max(0)
        case "mean" | "mean_sqrt_len_tokens":
            pooled = states.sum(0) / len(states) ** (1 if mode == "mean" else 0.5)
        case "weightedmean":
            pooled = np.average(states, 0, first_position + 1 + np.arange(len(states)))
    return np.asarray(pooled)
