"""Builds a model's description. transformers fills in its config, since it knows each family."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from octavo.diagnostics.errors import OctavoError
from octavo.models.adapter_source import AdapterSource
from octavo.models.description import DESCRIPTION_FILE, TOKENIZER_FILE, Description, unknown_family
from octavo.models.generation_config import as_list, read_generation_config
from octavo.models.gguf_source import GgufSource
from octavo.models.pooling_files import most_tokens, read_pooling
from octavo.models.source import METADATA_FILES, NAMED_TEMPLATES, Source, reading
from octavo.models.tokenizer import read_tokenizer

_STANDARD_NAMES = "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size"
_FILES_WITH_TEMPLATES = "tokenizer_config.json", "chat_template.json", "processor_config.json"


def describe(folder: Path, source: Source) -> None:
    for unneeded in "torch", "torchvision":  # importing them would cost seconds
        sys.modules.setdefault(unneeded, None)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        warnings: list[str] = []
        _describe(folder, _as_usual_files(source, Path(scratch), warnings.append), warnings)


def _as_usual_files(source: Source, scratch: Path, warn: Callable[[str], None]) -> Source:
    """A folder with the config, tokenizer and templates as transformers saves them."""
    if isinstance(source, GgufSource):
        from octavo.models.formats.gguf.metadata import write_usual_files

        write_usual_files(source, scratch, warn)
        return Source(source.label, scratch, on_hub=False)
    try:
        source.fetch(METADATA_FILES)  # completes a snapshot that another program began
    except OctavoError:
        if not (source.folder / "tokenizer_config.json").exists():
            raise
    if not isinstance(source, AdapterSource):
        return source
    from octavo.models.formats.lora import Adapter

    base = _as_usual_files(source.base, scratch, warn)
    if source.read_json("modules.json") or base.read_json("modules.json"):
        raise OctavoError(f"{source.name} has an adapter for an embedding model. Merge it first.")
    Adapter(source).change_config(config := base.read_json("config.json"))
    (scratch / "config.json").write_text(json.dumps(config))
    source.link_metadata(scratch)
    return Source(source.name, scratch, on_hub=False)


def _describe(folder: Path, source: Source, warnings: list[str]) -> None:
    try:
        config, is_known = _read_config(source, folder)
        tokenizer, special_tokens = read_tokenizer(source)
        templates = _read_templates(source)
    except OctavoError:
        raise
    except Exception as error:  # transformers raises all kinds
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "it needs its own code to be run, which Octavo never does."
        raise OctavoError(
            f"Cannot read the config and tokenizer of {source.name}: {cause}"
        ) from error
    text = config.get_text_config()
    if not getattr(text, "vocab_size", None):
        if not is_known:
            raise unknown_family(source, source.read_json("config.json"))
        raise OctavoError(f"{source.name} is no language model: config.json has no vocab_size.")

    sampling_defaults, ends = read_generation_config(source, warnings.append)
    ends += as_list([getattr(part, "eos_token_id", None) for part in (config, text)])
    ends += as_list(tokenizer.token_to_id(special_tokens.get("eos_token", "")))
    fields = json.loads(config.to_json_string(use_diff=False)) | {"model_type": config.model_type}
    fields |= {name: getattr(text, name, None) for name in _STANDARD_NAMES}
    pooling = read_pooling(source, fields, tokenizer, templates.get("default", ""))
    context = _context_tokens(text)
    description = Description(
        config=fields,
        context_tokens=most_tokens(source, fields, context) if pooling else context,
        pooling=pooling,
        vocab_size=text.vocab_size,
        eos_token_ids=[int(end) for end in dict.fromkeys(ends) if end in range(text.vocab_size)],
        sampling_defaults=sampling_defaults,
        chat_templates={} if pooling else templates,
        special_tokens=special_tokens,
        is_known_to_transformers=is_known,
        warnings=warnings,
    )
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    (folder / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(description))


def _read_config(source: Source, folder: Path) -> tuple[Any, bool]:
    """And whether transformers knows the family. vLLM and OpenVINO IR can do without that."""
    import transformers

    given = _with_declared_types(source.read_json("config.json"))
    (folder / "config.json").write_text(json.dumps(given))  # transformers refuses a BOM
    if given.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False), True
    if isinstance(given.get("text_config"), dict):
        given["text_config"] = transformers.PreTrainedConfig(**given["text_config"])
    return transformers.PreTrainedConfig(**given), False


def _with_declared_types(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5.0 took 8 for 8.0, 8.0 for 8 and null for false. Later ones refuse them."""
    import transformers

    classes, family = transformers.CONFIG_MAPPING, config.get("model_type")
    fields = getattr(classes[family], "__dataclass_fields__", {}) if family in classes else {}

    def retyped(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_declared_types(value)
        if name in fields and fields[name].type is bool and value is None:
            return False
        if name in fields and isinstance(value, int | float):
            with contextlib.suppress(TypeError, msgspec.ValidationError):  # transformers judges
                return msgspec.convert(value, fields[name].type, strict=False)
        return value

    return {name: retyped(name, value) for name, value in config.items()}


def _read_templates(source: Source) -> dict[str, str]:
    """Files of their own win over those inside JSON."""
    templates: dict[str, str] = {}
    for name in _FILES_WITH_TEMPLATES:
        if not templates and (found := source.read_json(name).get("chat_template")):
            if isinstance(found, list):
                found = {item["name"]: item["template"] for item in found}
            templates = {"default": found} if isinstance(found, str) else found
    files = {path.stem: path for path in source.folder.glob(NAMED_TEMPLATES)}
    if os.path.lexists(default := source.folder / "chat_template.jinja"):
        templates, files["default"] = {}, default
    for name, path in files.items():
        with reading(path):
            templates[name] = path.read_text("utf-8-sig")
    return templates


def _context_tokens(config: Any) -> int | None:
    stated: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's way of turning YaRN on leaves the stated context as it was.
        return max(stated, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return stated
