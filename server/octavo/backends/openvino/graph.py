"""Changes to an exported graph: paged attention, logits for chosen rows, and fixed RoPE."""

import functools
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset13 as ops

# A private API, which is why pyproject.toml bounds OpenVINO's version.
from openvino._offline_transformations import paged_attention_transformation

from octavo.diagnostics.errors import OctavoError

LOGIT_ROWS = "logit_rows"
LAST_POSITION = "last_position"  # of the server's context
STEP_INPUTS = {
    "input_ids",
    "position_ids",
    "past_lens",
    "subsequence_begins",
    "block_indices",
    "block_indices_begins",
    "max_context_len",
    LOGIT_ROWS,
    LAST_POSITION,
}
CACHE_PREFIXES = "key_cache.", "value_cache."

_UNPAGED = {"ScaledDotProductAttention", "ReadValue", "Assign"}
_UNRECOGNISED = {"xglm", "gpt_neox_japanese", "mamba", "falcon_mamba", "zamba2", "nemotron_h"}
_RECURRENT = {"linear_attention", "mamba", "conv"}  # of the types of layers
_AFTER_HEAD = {"Result", "Convert", "Add", "Multiply", "Divide", "Tanh"}  # a bias, a scale, a cap
_SAME_VALUES = {"Convert", "Reshape", "Squeeze", "Unsqueeze"}
_WINDOW_PORT = 10  # of PagedAttentionExtension


def _refusal(architecture: str, reason: str) -> OctavoError:
    return OctavoError(f"The openvino back end cannot serve this {architecture} model: {reason}.")


def check_pageable(config: dict[str, Any]) -> None:
    """Refuses, before a download, what its config shows that `make_paged` would get wrong."""
    architecture = config["model_type"]
    if architecture == "mpt" or config.get("alibi"):  # Falcon-RW. BLOOM's form is recognised.
        reason = "OpenVINO's paged attention would drop its ALiBi biases"
    elif architecture in _UNRECOGNISED or _RECURRENT & set(config.get("layer_types") or ()):
        reason = "not all of its layers can become paged attention"
    else:
        return
    raise _refusal(architecture, f"{reason}. Use --backend vllm")


def make_paged(model: ov.Model, config: dict[str, Any]) -> None:
    architecture, layers = config["model_type"], config["num_hidden_layers"]
    refusal = functools.partial(_refusal, architecture)
    if not model.get_variables():
        raise refusal("its IR keeps no state; export it with --task text-generation-with-past")
    try:
        paged_attention_transformation(model)
    except RuntimeError as error:
        raise refusal("OpenVINO cannot turn its attention into paged attention") from error
    kinds = [node.get_type_name() for node in model.get_ops()]
    paged = kinds.count("PagedAttentionExtension")
    if _UNPAGED.intersection(kinds) or paged < (layers or 1):
        raise refusal(f"only {paged} of its {layers} layers became paged attention")
    if not _gather_before_head(model):
        raise refusal("its LM head was not found")
    _fix_rope_factors(model)
    if architecture == "gpt_neo":
        _restore_local_attention(model, config["attention_layers"], config["window_size"])
    for port in model.inputs:
        if not (port.get_names() & STEP_INPUTS or port.any_name.startswith(CACHE_PREFIXES)):
            raise refusal(f"it needs the input {port.any_name}")


def _restore_local_attention(model: ov.Model, kinds: list[str], window: int) -> None:
    """The transformation drops a mask that it does not recognise, as GPT-Neo's."""
    for layer, kind in enumerate(kinds):
        if kind == "local":
            (keys,) = model.input(f"key_cache.{layer}").get_target_inputs()
            size = ops.constant(window, np.int32)
            keys.get_node().input(_WINDOW_PORT).replace_source_output(size.output(0))


def _fix_rope_factors(model: ov.Model) -> None:
    """LongRoPE picks its factors by a step's highest position, which may be another request's.

    It gets the context's last position instead, as in vLLM and llama.cpp. That is an input, since
    the context is known only once the model is compiled.
    """
    last = ops.parameter([], np.int64, name=LAST_POSITION)
    last.output(0).set_names({LAST_POSITION})
    maxima = [node for node in model.get_ops() if _is_highest_position(node)]
    for node in maxima:
        node.output(0).replace(ops.convert(last, node.get_element_type()).output(0))
    if maxima:
        model.add_parameters([last])
        model.validate_nodes_and_infer_types()


def _is_highest_position(node: ov.Node) -> bool:
    if node.get_type_name() != "ReduceMax":
        return False
    values = node.input_value(0)
    while values.get_node().get_type_name() in _SAME_VALUES:
        values = values.get_node().input_value(0)
    return "position_ids" in values.get_names()


def _gather_before_head(model: ov.Model) -> bool:
    head = model.output("logits").get_node()
    while head.get_type_name() in _AFTER_HEAD:
        head = head.input_value(0).get_node()
    if head.get_type_name() != "MatMul":
        return False
    rows = ops.parameter([-1], np.int32, name=LOGIT_ROWS)
    rows.output(0).set_names({LOGIT_ROWS})
    hidden = head.input_value(0)  # [tokens, 1, width]
    head.input(0).replace_source_output(ops.gather(hidden, rows, 0).output(0))
    model.add_parameters([rows])
    model.validate_nodes_and_infer_types()
    return True
