"""What llama.cpp's converter does to tensors. Each function undoes what it is named after.

They change one layer's tensors in place, by names such as "attn_q.weight".
"""

import math
from collections.abc import Callable

import numpy as np

from octavo.models.formats.gguf.config import Keys
from octavo.models.formats.views import View

Layer = dict[str, View]
Conversion = Callable[[Layer, Keys], None]

_KINDS = "weight", "bias"


def fused_qkv(layer: Layer, keys: Keys) -> None:
    """By --fuse-qkv. A delta net's input has the same name."""
    for kind in _KINDS:
        if "attn_output.weight" in layer and (fused := layer.pop(f"attn_qkv.{kind}", None)):
            queries = layer["attn_output.weight"].shape[-1]
            if keys.architecture.startswith(("qwen35", "qwen3next")):
                queries *= 2  # with their gates
            parts = fused.split(queries, (fused.shape[0] - queries) // 2)
            layer.update(zip([f"attn_{x}.{kind}" for x in "qkv"], parts, strict=True))


def fused_experts(layer: Layer, keys: Keys) -> None:
    """By --fuse-gate-up-exps."""
    _split(layer, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")


def split_gate_and_up(layer: Layer, keys: Keys) -> None:
    for name in [name for name in layer if name.startswith("ffn_up")]:
        gate = layer.pop(name.replace("up", "gate"))
        layer[name.replace("up", "gate_up")] = gate.then(layer.pop(name))


def deinterleaved_experts(layer: Layer, keys: Keys) -> None:
    split_gate_and_up(layer, keys)
    for name in {f"ffn_gate_up_exps.{kind}" for kind in _KINDS} & layer.keys():
        layer[name] = layer[name].rows(np.arange(layer[name].shape[0]).reshape(2, -1).T.ravel())


def paired_rope_rows(layer: Layer, keys: Keys) -> None:
    """The two halves of each query and key head are interleaved."""
    for name in {f"attn_{x}.{kind}" for x in "qk" for kind in _KINDS} & layer.keys():
        pairs = np.arange(layer[name].shape[0]).reshape(-1, keys.head_size // 2, 2)
        layer[name] = layer[name].rows(pairs.swapaxes(1, 2).ravel())


def norm_offsets(layer: Layer, keys: Keys) -> None:
    """The 1 that these families add to a norm's weights is added already."""
    for name, view in layer.items():
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer[name] = view.map(lambda weights: weights - 1)


def flat_shared_gate(layer: Layer, keys: Keys) -> None:
    if gate := layer.get("ffn_gate_inp_shexp.weight"):
        layer["ffn_gate_inp_shexp.weight"] = gate.reshape(1, keys.hidden_size)


def recurrence_shapes(layer: Layer, keys: Keys) -> None:
    """Axes come and go, and `A_log` is stored as -exp(A_log)."""
    for name in {"ssm_a", "ssm_d", "ssm_norm.weight"} & layer.keys():
        layer[name] = layer[name].reshape(math.prod(layer[name].shape))
    for name in {"ssm_conv1d.weight", "shortconv.conv.weight"} & layer.keys():
        layer[name] = layer[name].reshape(layer[name].shape[0], 1, layer[name].shape[-1])
    if "ssm_a" in layer:
        layer["ssm_a"] = layer["ssm_a"].map(lambda decay: np.log(-decay))


def merged_delta_inputs(layer: Layer, keys: Keys) -> None:
    heads, value_size, _, _ = keys.recurrence
    _split(layer, "attn_qkv_gate", "attn_qkv", "attn_gate", heads * value_size)
    _split(layer, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")


def tiled_value_heads(layer: Layer, keys: Keys) -> None:
    """The first value head of each key head comes first, then the second of each, and so on."""
    if "ssm_out.weight" not in layer:
        return
    heads, value_size, key_heads, key_size = keys.recurrence
    by_head = np.arange(heads).reshape(-1, key_heads).T.ravel()
    values = np.arange(heads * value_size).reshape(heads, -1)[by_head].ravel()
    before = 2 * key_heads * key_size
    for order, names in [
        (by_head, ["ssm_a", "ssm_dt.bias", "ssm_beta.weight", "ssm_alpha.weight"]),
        (values, ["attn_gate.weight"]),
        (np.r_[:before, before + values], ["attn_qkv.weight", "ssm_conv1d.weight"]),
    ]:
        layer |= {name: layer[name].rows(order) for name in names}
    layer["ssm_out.weight"] = layer["ssm_out.weight"].columns(values)


def grouped_delta_inputs(layer: Layer, keys: Keys) -> None:
    """Qwen3-Next's matrices have all the outputs of one key head, and then the next one's."""
    heads, value_size, key_heads, key_size = keys.recurrence
    share = heads // key_heads
    for name, sizes, halves in [
        ("ssm_in", [key_size, key_size, share * value_size], ("attn_qkv", "attn_gate")),
        ("ssm_ba", [share], ("ssm_beta", "ssm_alpha")),
    ]:
        if grouped := layer.pop(f"{name}.weight", None):
            rows = np.arange(grouped.shape[0]).reshape(key_heads, -1)
            *first, second = np.split(rows, np.cumsum(sizes), axis=1)
            layer[f"{halves[0]}.weight"] = grouped.rows(np.concatenate(first, axis=None))
            layer[f"{halves[1]}.weight"] = grouped.rows(second.ravel())


def _split(layer: Layer, name: str, first: str, second: str, second_rows: int = 0) -> None:
    """In halves, unless `second_rows` is given."""
    if fused := layer.pop(f"{name}.weight", None):
        rows = fused.shape[0] - (second_rows or fused.shape[0] // 2)
        layer[f"{first}.weight"], layer[f"{second}.weight"] = fused.split(rows)
