"""A model's files as both transformers and vLLM read them right, with links to its weights.

Each loads folders that the other does not, and both would rebuild the tokenizer.
"""

import json
import shutil
from pathlib import Path

from octavo.config.settings import Settings
from octavo.models.description import TOKENIZER_FILE, Model
from octavo.models.generation_config import GENERATION_CONFIG
from octavo.models.source import METADATA_FILES, SHARD_INDEX, tensor_names
from octavo.models.store import code_digest, ensure_entry


def open_standard_folder(settings: Settings, model: Model) -> Path:
    """Downloads the weights. Having no copy, it fails if they changed since Octavo started."""
    files = model.source.fetch_weights()
    key = code_digest([Path(__file__)]), model.description_dir.name, files
    return ensure_entry(settings, model.source, "links", key, f"{__name__}:lay_out", model)


def lay_out(folder: Path, model: Model) -> None:
    source = model.source
    weight_map: dict[str, str] = {}
    for path in source.fetch_weights():
        name = str(path.relative_to(source.folder)).replace("/", "-")
        (folder / name).symlink_to(path)
        weight_map |= dict.fromkeys(tensor_names(path), name)
    for pattern in METADATA_FILES:
        for path in source.folder.glob(pattern):
            if path.parent == source.folder and path.is_file():
                shutil.copyfile(path, folder / path.name)
    shutil.copyfile(model.tokenizer_file, folder / TOKENIZER_FILE)

    config = json.loads((model.description_dir / "config.json").read_bytes())
    config.pop("transformers_weights", None)
    tokenizer_config = source.read_json("tokenizer_config.json") | model.description.special_tokens
    tokenizer_config.pop("auto_map", None)
    for name, content in {
        "config.json": config,
        "tokenizer_config.json": tokenizer_config | {"tokenizer_class": "PreTrainedTokenizerFast"},
        GENERATION_CONFIG: {"eos_token_id": model.description.eos_token_ids or None},
        SHARD_INDEX: {"metadata": {}, "weight_map": weight_map},
    }.items():
        (folder / name).write_text(json.dumps(content))
