"""A GGUF file's metadata, written out as the files that transformers saves."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from octavo.models.description import TOKENIZER_FILE
from octavo.models.formats.gguf.architectures import read_architecture
from octavo.models.formats.gguf.blocks import FLOATS, NARROW
from octavo.models.formats.gguf.config import common_config
from octavo.models.formats.gguf.file import GgufFile
from octavo.models.formats.gguf.tensors import original_tensors
from octavo.models.formats.gguf.vocabulary import Vocabulary
from octavo.models.generation_config import GENERATION_CONFIG
from octavo.models.gguf_source import GgufSource

_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_TEMPLATE = "tokenizer.chat_template"


def write_usual_files(source: GgufSource, folder: Path, warn: Callable[[str], None]) -> None:
    file = GgufFile(source)
    architecture, keys = read_architecture(file)
    original_tensors(file)  # refuses tensors that it has no use for
    config = {"model_type": architecture.model_type} | common_config(keys)
    config |= architecture.config(keys)
    types = {info.type for info in file.infos.values()} - FLOATS.keys()
    if types:
        config["quantization_config"] = {"quant_method": "gguf", "bits": _mean_bits(file)}
    if others := sorted(kind.name for kind in types - NARROW.keys()):
        warn(f"The {', '.join(others)} weights of {file.name} are widened to int8 in memory.")

    vocabulary = Vocabulary(file)
    tokenizer, tokenizer_config = vocabulary.tokenizer()
    tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    templates = {
        key.removeprefix(_TEMPLATE).lstrip(".") or "default": file.get(key, str)
        for key in file.metadata
        if f"{key}.".startswith(f"{_TEMPLATE}.")
    }
    sampling = {n: file.metadata.get(f"general.sampling.{x}") for n, x in _SAMPLING_KEYS.items()}
    for name, content in {
        "config.json": config,
        "tokenizer_config.json": tokenizer_config | {"chat_template": templates},
        GENERATION_CONFIG: sampling | {"eos_token_id": vocabulary.ends()},
    }.items():
        (folder / name).write_text(json.dumps(content))


def _mean_bits(file: GgufFile) -> float:
    """That a weight takes in memory."""
    counts = {name: math.prod(info.shape) for name, info in file.infos.items()}
    sizes = (x.nbytes if x.type in NARROW else counts[name] for name, x in file.infos.items())
    return round(8 * sum(sizes) / sum(counts.values()), 2)
