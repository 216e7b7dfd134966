"""Language models that are published inside an image-text model, or beside other parts."""

import re
from typing import Any

# Given only text, each of these computes exactly what its language model does.
_WRAPPERS = {
    *("gemma3", "gemma4", "gemma4_unified", "idefics3", "lfm2_vl", "mistral3"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_vl", "smolvlm"),
}
_BODY = re.compile(r"^((model\.)?(language|text)_model(\.model)?|backbone)\.(?!lm_head)")
_BERT_BODY = re.compile(r"^(bert|roberta)\.")
_OTHER_PARTS = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|model|embedder)|embed_(vision|audio)"
    r"|multi_modal_projector|connector|mtp)\."
)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's, or else `config` itself."""
    if config["model_type"] not in _WRAPPERS:
        return config
    text: dict[str, Any] = config["text_config"]
    is_tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return text | {"tie_word_embeddings": bool(is_tied)}


def standard_name(tensor: str) -> str:
    """As it would be in a plain language model, or in a BERT that was saved without a head."""
    tensor = _BERT_BODY.sub("", tensor).replace("LayerNorm.gamma", "LayerNorm.weight")
    tensor = tensor.replace("LayerNorm.beta", "LayerNorm.bias")
    return _BODY.sub("model.", tensor).removeprefix("language_model.")


def is_needed_for_text(tensor: str) -> bool:
    """Not if it is of a vision or audio tower, or of a multi-token prediction head."""
    return not _OTHER_PARTS.match(tensor)
