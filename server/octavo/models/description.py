"""What serving needs to know about a model, in a form that loads without transformers."""

import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.locate import locate
from octavo.models.source import Source
from octavo.models.store import code_digest, ensure_entry
from octavo.protocol.pooling import Pooling

log = logging.getLogger(__name__)

DESCRIPTION_FILE = "description.json"
TOKENIZER_FILE = "tokenizer.json"

_MADE_BY = (
    "descri*.py",
    "generation_config.py",
    "tokenizer*.py",
    "pooling_files.py",
    "*/gguf/*.py",
    "*/lora.py",
    "adapter_source.py",
)


class Description(msgspec.Struct, frozen=True):
    config: dict[str, Any]  # with transformers' defaults filled in, under its standard names
    context_tokens: int | None
    vocab_size: int
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    chat_templates: dict[str, str]  # "default", and for some models "tool_use"
    special_tokens: dict[str, str]  # such as "bos_token"
    is_known_to_transformers: bool = True  # if not, `config` has no defaults filled in
    pooling: Pooling | None = None  # of an embedding or rerank model
    warnings: list[str] = []  # of what was left out


@dataclass(frozen=True)
class Model:
    source: Source
    description: Description
    description_dir: Path

    @property
    def tokenizer_file(self) -> Path:
        return self.description_dir / TOKENIZER_FILE


def unknown_family(source: Source, config: dict[str, Any]) -> OctavoError:
    has_code = "auto_map" in config
    need = "its own code to be run, which Octavo never does" if has_code else "a later transformers"
    return OctavoError(
        f"transformers {version('transformers')} does not know the model type "
        f"{config.get('model_type')!r}: {source.name} needs {need}. "
        "If vLLM knows it, use --backend vllm."
    )


def read_description(folder: Path) -> Description:
    return msgspec.json.decode((folder / DESCRIPTION_FILE).read_bytes(), type=Description)


def open_model(settings: Settings) -> Model:
    """Downloads no weights. The same settings always give the same version of the model."""
    place = settings.model, settings.revision
    if place not in settings.sources:
        settings.sources[place] = locate(*place)
    source = settings.sources[place]
    code = code_digest(path for name in _MADE_BY for path in Path(__file__).parent.glob(name))
    builder = "octavo.models.describe:describe"
    key = code, version("transformers"), version("tokenizers")
    folder = ensure_entry(settings, source, "description", key, builder, source)
    description = read_description(folder)
    for warning in description.warnings:
        log.warning("%s", warning)
    return Model(source, description, folder)
