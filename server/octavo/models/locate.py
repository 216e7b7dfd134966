"""From the name that a user gives to a model's files."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

import huggingface_hub

from octavo.diagnostics.errors import OctavoError
from octavo.models.gguf_source import (
    USUAL_TAG,
    GgufSource,
    choose,
    gguf_files_in,
    matching,
    parts_of,
)
from octavo.models.source import METADATA_FILES, Source, download, using_hub

_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")  # as Ollama's users write it


def locate(name: str, revision: str | None) -> Source:
    """A snapshot that is already on disk is used as it is, with no network request."""
    place, tag = _without_tag(name)
    if os.path.lexists(path := Path(place).expanduser()):
        if revision:
            raise OctavoError(f"--revision is for Hugging Face models, but {place} is on disk.")
        source = _in_folder(place, path.resolve(), tag) if path.is_dir() else _in_file(place, path)
    elif (place := _HUB_HOST.sub("", place)).startswith(("/", ".", "~")) or place.count("/") > 1:
        raise _not_a_model(place)
    else:
        source = _on_hub(place, revision, tag)
    if not isinstance(source, GgufSource) and not source.read_json("config.json"):
        raise OctavoError(f"{name} has no config.json, so it is not a Hugging Face model.")
    return replace(source, name=f"{place}:{tag}" if tag else place).stamped()


def _without_tag(name: str) -> tuple[str, str | None]:
    place, colon, tag = name.rpartition(":")
    if not (colon and place and tag) or os.path.lexists(Path(name).expanduser()):
        return name, None
    return place, tag


def _not_a_model(name: str) -> OctavoError:
    return OctavoError(
        f"{name} is not a folder or a GGUF file. Give one of those, or a Hugging Face id."
    )


def _in_file(name: str, path: Path) -> Source:
    """It is not resolved: in Hugging Face's cache, only the links lie beside the other parts."""
    source = GgufSource(name, path.parent.resolve(), on_hub=False, parts=parts_of(path.name))
    if path.suffix != ".gguf":  # Ollama's files have hashes for names
        if not path.is_file():
            raise _not_a_model(name)
        with source.open(path.name) as file:
            if file.read(4) != b"GGUF":
                raise _not_a_model(name)
    return source


def _in_folder(name: str, folder: Path, tag: str | None) -> Source:
    source, files = Source(name, folder, on_hub=False), gguf_files_in(folder)
    if tag or (files and not source.has_weights):
        return GgufSource(name, folder, on_hub=False, parts=choose(name, files, tag))
    return source


def _on_hub(name: str, revision: str | None, tag: str | None) -> Source:
    if not tag and "gguf" not in name.lower():  # a repository so named may have a config.json too
        with using_hub(name, revision):
            config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str):
            return Source(name, Path(config).parent, on_hub=True)

    on_disk = []
    with contextlib.suppress(OSError, ValueError):
        only_cached = {"revision": revision, "allow_patterns": [], "local_files_only": True}
        folder = Path(huggingface_hub.snapshot_download(name, **only_cached))
        on_disk = gguf_files_in(folder)
    files = on_disk
    if not matching(on_disk, tag or USUAL_TAG):
        try:
            with using_hub(name, revision):
                folder = download(name, revision, METADATA_FILES)
                files = huggingface_hub.list_repo_files(name, revision=folder.name)
        except OctavoError:
            if not matching(on_disk, tag):
                raise
    if tag or (matching(files, None) and not any(x.endswith(".safetensors") for x in files)):
        return GgufSource(name, folder, on_hub=True, parts=choose(name, files, tag))
    return Source(name, folder, on_hub=True)
