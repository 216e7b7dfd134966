"""A model's files as both transformers and vLLM read them right, with links to its weights.

Each loads folders that the other does not, and both would rebuild the tokenizer.
"""

import json
import shutil
from pathlib import Path

from safetensors.numpy import save_file

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.models.adapter_source import AdapterSource
from octavo.models.description import TOKENIZER_FILE, Model
from octavo.models.formats.lora import Adapter
from octavo.models.formats.quantization import read_quantization
from octavo.models.formats.quantized import decoded
from octavo.models.formats.safetensors import Safetensors
from octavo.models.generation_config import GENERATION_CONFIG
from octavo.models.source import METADATA_FILES, SHARD_INDEX, tensor_names
from octavo.models.store import code_digest, ensure_entry


def open_standard_folder(settings: Settings, model: Model) -> Path:
    """Downloads the weights. Having no copy, it fails if they changed since Octavo started."""
    files = model.source.fetch_weights()
    key = code_digest([Path(__file__)]), model.description_dir.name, files
    return ensure_entry(settings, model.source, "links", key, f"{__name__}:lay_out", model)


def lay_out(folder: Path, model: Model) -> None:
    source = model.source.base if isinstance(model.source, AdapterSource) else model.source
    shards = {
        folder / str(path.relative_to(source.folder)).replace("/", "-"): path
        for path in source.fetch_weights()
    }
    for link, path in shards.items():
        link.symlink_to(path)
    if isinstance(model.source, AdapterSource):
        if method := read_quantization(model.description.config).method:
            raise OctavoError(f"Only --backend cpu merges an adapter into {method} weights.")
        _merge(Adapter(model.source), list(shards))
    weight_map = {tensor: link.name for link in shards for tensor in tensor_names(link)}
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


def _merge(adapter: Adapter, links: list[Path]) -> None:
    """Replaces the links to shards that the adapter changes. New tensors go into the first."""
    base = Safetensors(links)
    changed = adapter.merged_into(base).own
    for link in links:
        tensors = {name: base.read_any(name) for name in tensor_names(link)}
        new = changed.keys() - base.names if link == links[0] else set()
        if names := changed.keys() & tensors.keys() | new:
            dtype = max(tensors.values(), key=lambda values: values.size).dtype  # not a norm's
            tensors |= {name: decoded(changed[name].read(None), dtype) for name in names}
            link.unlink()
            save_file(tensors, link, {"format": "pt"})
