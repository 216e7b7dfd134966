"""A GGUF file's tensors, as the checkpoint that it was made from has them."""

import collections
import re

from octavo.models.formats.gguf.architectures import USUAL_NAMES, read_architecture
from octavo.models.formats.gguf.conversions import Layer
from octavo.models.formats.gguf.file import GgufFile
from octavo.models.formats.views import View, Views

_NAME = re.compile(r"(?:blk\.(\d{1,5})\.)?(.*)", re.DOTALL)
_IN_THE_CONFIG = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"


def original_tensors(file: GgufFile) -> Views:
    architecture, keys = read_architecture(file)
    layers: dict[int | None, Layer] = collections.defaultdict(dict)
    for name in file.infos.keys() - _IN_THE_CONFIG:
        number, own = _NAME.findall(name)[0]
        layers[int(number) if number else None][own] = file.view(name)
    for extra in range(keys.size("nextn_predict_layers", 0)):  # which predict further tokens
        layers.pop(len(keys.layers) + extra, None)

    names = USUAL_NAMES | architecture.names
    views: dict[str, View] = {}
    for index, layer in layers.items():
        try:
            for undo in architecture.conversions:
                undo(layer, keys)
        except (ValueError, KeyError) as error:
            raise file.damaged(f"layer {index} does not fit its keys: {error}") from error
        prefix = "" if index is None else f"model.layers.{index}."
        for own, view in layer.items():
            module, _, kind = own.rpartition(".")
            if own not in names and (module not in names or kind not in ("weight", "bias")):
                raise file.unsupported(f"the tensor {own!r:.80}")
            name = prefix + (names.get(own) or f"{names[module]}.{kind}")
            if "{expert}" in name:
                views |= {name.format(expert=n): view.expert(n) for n in range(view.experts)}
            else:
                views[name] = view
    return Views(views)
