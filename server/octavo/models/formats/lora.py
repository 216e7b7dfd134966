"""Merges a LoRA adapter into its base's tensors, each as it is read."""

import collections
import math
import re
from typing import Any

import msgspec
import numpy as np

from octavo.diagnostics.errors import OctavoError
from octavo.models.adapter_source import ADAPTER_CONFIG, AdapterSource
from octavo.models.formats.quantized import Array, decoded
from octavo.models.formats.safetensors import Safetensors
from octavo.models.formats.tensors import Tensors
from octavo.models.formats.views import View, Views
from octavo.models.source import reading
from octavo.models.wrappers import is_needed_for_text, standard_name

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+?)(?:\.base_layer|\.modules_to_save)?"
    r"\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector|weight|bias)"
)
_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
}
_TABLE, _HEAD = "embed_tokens", "lm_head"
# With these, an adapter is more than a product to add to each of some matrices.
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *(
        "monteclora_config",
        "target_parameters",
        "trainable_token_indices",
        "use_bdlora",
        "use_qalora",
    ),
)
_USUAL: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The other ways, such as PiSSA, change the base as well.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}


class _Config(msgspec.Struct):
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = False
    fan_in_fan_out: bool | None = False


class Adapter:
    def __init__(self, source: AdapterSource) -> None:
        given, self._path = source.read_json(ADAPTER_CONFIG), source.fetch_adapter()
        unusual = [key for key, values in _USUAL.items() if given.get(key) not in values]
        for key in (*unusual, *filter(given.get, _UNMERGEABLE)):
            raise self._refusal(f"its {key} is {given.get(key)!r:.60}")
        with reading(source.folder / ADAPTER_CONFIG):
            self._config = msgspec.convert(given, _Config, strict=False)
            try:
                patterns = (self._config.alpha_pattern or {}).items()
                self._alphas = {re.compile(rf"(.*\.)?({key})"): alpha for key, alpha in patterns}
            except re.error as error:
                raise ValueError(f"alpha_pattern: {error}") from error
        self._stored = Safetensors([self._path])
        self._modules: dict[str, dict[str, str]] = collections.defaultdict(dict)  # tensors by role
        for name in self._stored.all_names:
            if ".original_module." in name:  # which a trained copy replaces
                continue
            if not (parts := _TENSOR.fullmatch(name)) or ".lora_" in parts[1]:
                raise self._refusal(f"it has the tensor {name}")
            self._modules[parts[1]][_ROLES.get(parts[2], parts[2])] = name
        if not self._modules:
            raise self._refusal("it has no tensors")

    def change_config(self, config: dict[str, Any]) -> None:
        """An adapter may add tokens, and changes a tied table and head each by itself."""
        for module, roles in self._modules.items():
            if module.endswith((_TABLE, _HEAD)):
                for part in config, config.get("text_config") or {}:
                    part["tie_word_embeddings"] = False
                if "weight" in roles:
                    text = config.get("text_config") or config
                    text["vocab_size"] = self._stored.shape(roles["weight"])[0]

    def merged_into(self, base: Tensors) -> Views:
        """An image encoder's modules are left out."""
        names = {_plain(name): name for name in base.names}
        views = {}
        table = names.get(f"{_TABLE}.weight")
        if table and any(module.endswith((_TABLE, _HEAD)) for module in self._modules):
            head = names.setdefault(f"{_HEAD}.weight", f"{_HEAD}.weight")
            views[head] = _view(base, head if head in base.names else table)
        for module, roles in self._modules.items():
            if not is_needed_for_text(f"{module}."):
                continue
            if not (name := names.get(_plain(f"{module}.weight"))):
                raise self._refusal(f"its base has no {module}")
            views[name] = self._weight(module, roles, views.get(name) or _view(base, name))
            bias = name.removesuffix("weight") + "bias"
            if "bias" in roles:
                views[bias] = _view(self._stored, roles["bias"])
        return Views(views, base)

    def _weight(self, module: str, roles: dict[str, str], original: View) -> View:
        start = _view(self._stored, roles["weight"]) if "weight" in roles else original
        if not roles.keys() & {"A", "B"}:
            return start
        shapes = {role: self._stored.shape(name) for role, name in roles.items()}
        down, up = shapes.get("A", ()), shapes.get("B", ())
        is_turned = "embedding" in roles.get("A", "") or self._config.fan_in_fan_out
        outputs_first = start.shape[::-1] if is_turned else start.shape
        magnitudes = roles.get("lora_magnitude_vector")
        if (
            len(down) != 2
            or not down[0]
            or (*up, down[1]) != (outputs_first[0], down[0], *outputs_first[1:])
            or (magnitudes and self._stored.shape(magnitudes) != up[:1])
        ):
            raise self._refusal(f"its {module} does not fit the base's shape {start.shape}")
        alphas = (alpha for pattern, alpha in self._alphas.items() if pattern.fullmatch(module))
        rank = math.sqrt(down[0]) if self._config.use_rslora else down[0]
        scale = next(alphas, self._config.lora_alpha) / rank

        def merge(weights: Array) -> Array:
            up, down = (decoded(self._stored.read(roles[role])) for role in "BA")
            merged: Array = (up * scale) @ down + (weights.T if is_turned else weights)
            if magnitudes:  # DoRA gives each output's length apart
                lengths = decoded(self._stored.read(magnitudes)) / np.linalg.norm(merged, axis=1)
                merged *= lengths[:, None]
            return np.ascontiguousarray(merged.T) if is_turned else merged

        return start.map(merge)

    def _refusal(self, cause: str) -> OctavoError:
        return OctavoError(f"Cannot merge the adapter {self._path}: {cause}.")


def _plain(name: str) -> str:
    """The same for a module in memory and in any of its checkpoints."""
    return standard_name(name).removeprefix("model.").removeprefix("transformer.")


def _view(tensors: Tensors, name: str) -> View:
    return View(tensors.shape(name), lambda _: tensors.read(name))
