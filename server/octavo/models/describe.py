"""Builds a model's description with transformers, which knows each family's quirks."""

import json
import sys
from pathlib import Path
from typing import Any

import msgspec

from octavo.diagnostics.errors import OctavoError
from octavo.models.description import DESCRIPTION_FILE, TOKENIZER_FILE, Description
from octavo.models.source import METADATA_FILES, Source

_SAMPLING_KEYS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
_STANDARD_NAMES = "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"


def describe(folder: Path, source: Source) -> None:
    for unneeded in "torch", "torchvision":  # importing them would cost seconds
        sys.modules.setdefault(unneeded, None)  # type: ignore[arg-type]
    import transformers

    try:
        source.fetch(METADATA_FILES)  # completes a snapshot that another program began
    except OctavoError:
        if not (source.folder / "tokenizer_config.json").exists():
            raise
    try:
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False
        )
        backend = tokenizer.backend_tokenizer
        generation_file = source.folder / "generation_config.json"
        generation = json.loads(generation_file.read_bytes()) if generation_file.exists() else {}
    except Exception as error:  # transformers raises all kinds
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "it needs its own code to be run, which Octavo never does."
        raise OctavoError(
            f"Cannot read the config and tokenizer of {source.name}: {cause}"
        ) from error
    if backend.get_vocab_size(with_added_tokens=False) <= len(tokenizer.all_special_tokens):
        raise OctavoError(f"{source.name} has no tokenizer files, such as tokenizer.json.")

    backend.no_truncation()
    backend.no_padding()
    (folder / TOKENIZER_FILE).write_text(backend.to_str(), encoding="utf-8")
    text = config.get_text_config()
    templates = tokenizer.chat_template or {}
    ends = (
        generation.get("eos_token_id"),
        getattr(text, "eos_token_id", None),
        tokenizer.eos_token_id,
    )
    description = Description(
        config=json.loads(config.to_json_string(use_diff=False))
        | {name: getattr(text, name, None) for name in _STANDARD_NAMES},
        context_tokens=_context_tokens(text),
        vocab_size=text.vocab_size,
        eos_token_ids=[token for token in _flatten(ends) if 0 <= token < text.vocab_size],
        sampling_defaults={
            k: generation[k] for k in _SAMPLING_KEYS if generation.get(k) is not None
        },
        chat_templates={"default": templates} if isinstance(templates, str) else templates,
        special_tokens={
            name: token
            for name, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str)
        },
    )
    (folder / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))


def _context_tokens(config: Any) -> int | None:
    stated: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's way of turning YaRN on leaves the stated context as it was.
        return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return stated


def _flatten(ends: tuple[Any, ...]) -> list[int]:
    lists = [end if isinstance(end, list) else [end] for end in ends if end is not None]
    return list(dict.fromkeys(token for tokens in lists for token in tokens))
