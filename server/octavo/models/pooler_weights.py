"""Reads a `Pooler`'s weights: from the checkpoint, and from sentence-transformers' modules."""

import numpy as np

from octavo.diagnostics.errors import OctavoError
from octavo.models.builders import lm_head
from octavo.models.description import Model
from octavo.models.formats.checkpoint import Checkpoint
from octavo.models.formats.reader import open_checkpoint
from octavo.models.formats.safetensors import Safetensors
from octavo.models.formats.tensors import Array
from octavo.models.pooler import DenseLayer, Pooler
from octavo.models.source import Source
from octavo.models.spec import Linear, Pool
from octavo.protocol.pooling import Dense, Function, Normalize, Pooling


def read_classifier(head: Pool, checkpoint: Checkpoint) -> Pooler:
    def stored(linear: Linear, activation: Function) -> DenseLayer:
        weights, biases = read_floats(checkpoint, linear), checkpoint.bias(linear)
        return DenseLayer(weights, 0 if biases is None else biases, activation)

    *inner, last = head.classifier
    return Pooler([head.token], [*(stored(x, "Tanh") for x in inner), stored(last, "Identity")])


def read_pooler(model: Model, pooling: Pooling) -> Pooler:
    layers: list[DenseLayer | Normalize] = []
    if pooling.answer_ids:
        head_rows = open_checkpoint(model).matrix(lm_head(model.description.config).linear)
        yes, *no = head_rows[pooling.answer_ids].astype(np.float32)
        layers.append(DenseLayer((yes - sum(no))[None]))
    for module in pooling.modules:
        layers.append(_read_dense(model.source, module) if isinstance(module, Dense) else module)
    return Pooler(pooling.modes, layers)


def read_floats(checkpoint: Checkpoint, linear: Linear) -> Array:
    """Where `Checkpoint.matrix` would round to bfloat16."""
    return checkpoint.tensor(linear.parts[0][0], linear.outputs, linear.inputs)


def _read_dense(source: Source, module: Dense) -> DenseLayer:
    if not (path := source.folder / module.weights_file).exists():
        source.fetch([module.weights_file])
    if not path.exists():
        raise OctavoError(
            f"{source.name} has no {module.weights_file}. Octavo reads safetensors weights only."
        )
    tensors = Safetensors([path])
    found = {name: tensors.read(name).astype(np.float32) for name in tensors.names}
    if "linear.weight" not in found:
        raise OctavoError(f"{path} has no tensor linear.weight.")
    return DenseLayer(found["linear.weight"], found.get("linear.bias", 0), module.activation)
