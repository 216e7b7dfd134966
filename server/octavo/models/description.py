"""What serving needs to know about a model, in a form that loads without transformers."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from octavo.config.settings import Settings
from octavo.models.source import Source, locate
from octavo.models.store import code_digest, ensure_entry

DESCRIPTION_FILE = "description.json"
TOKENIZER_FILE = "tokenizer.json"


class Description(msgspec.Struct, frozen=True):
    config: dict[str, Any]  # with transformers' defaults filled in, under its standard names
    context_tokens: int | None
    vocab_size: int
    eos_token_ids: list[int]
    sampling_defaults: dict[str, Any]
    chat_templates: dict[str, str]  # "default", and for some models "tool_use"
    special_tokens: dict[str, str]  # such as "bos_token"


@dataclass(frozen=True)
class Model:
    source: Source
    description: Description
    description_dir: Path

    @property
    def tokenizer_file(self) -> Path:
        return self.description_dir / TOKENIZER_FILE


def read_description(folder: Path) -> Description:
    return msgspec.json.decode((folder / DESCRIPTION_FILE).read_bytes(), type=Description)


def open_model(settings: Settings) -> Model:
    """Downloads no weights."""
    source = locate(settings.model, settings.revision)
    code = code_digest(Path(__file__).parent.glob("descri*.py"))
    builder = "octavo.models.describe:describe"
    key = code, version("transformers")
    folder = ensure_entry(settings, source, "description", key, builder, source)
    return Model(source, read_description(folder), folder)
