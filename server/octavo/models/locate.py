"""From the name that a user gives to a model's files."""

import contextlib
import logging
import os
import re
from dataclasses import replace
from pathlib import Path

import huggingface_hub

from octavo.diagnostics.errors import OctavoError
from octavo.models.adapter_source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterSource
from octavo.models.gguf_source import (
    USUAL_TAG,
    GgufSource,
    choose,
    gguf_files_in,
    matching,
    parts_of,
)
from octavo.models.source import METADATA_FILES, WHOLE_WEIGHTS, Source, download, using_hub

log = logging.getLogger(__name__)

_HUB_HOST = re.compile(r"^(hf|huggingface)\.co/")  # as Ollama's users write it


def locate(name: str, revision: str | None) -> Source:
    """A snapshot that is already on disk is used as it is, with no network request."""
    source = _find(name, revision)
    return source if isinstance(source, GgufSource) else _with_adapter(source)


def _find(name: str, revision: str | None) -> Source:
    place, tag = _without_tag(name)
    if os.path.lexists(path := Path(place).expanduser()):
        if revision:
            raise OctavoError(f"--revision is for Hugging Face models, but {place} is on disk.")
        source = _in_folder(place, path.resolve(), tag) if path.is_dir() else _in_file(place, path)
    elif (place := _HUB_HOST.sub("", place)).startswith(("/", ".", "~")) or place.count("/") > 1:
        raise _not_a_model(place)
    else:
        source = _on_hub(place, revision, tag)
    return replace(source, name=f"{place}:{tag}" if tag else place).stamped()


def _with_adapter(source: Source) -> Source:
    """As in transformers, an adapter that lies beside a model's weights changes those."""
    config = source.read_json(ADAPTER_CONFIG)
    has_adapter = (
        _has(source, ADAPTER_WEIGHTS) if config else (source.folder / ADAPTER_WEIGHTS).exists()
    )
    if not (config or has_adapter):
        return _checked(source)
    if source.read_json("config.json") and (source.has_weights or _has(source, WHOLE_WEIGHTS)):
        if not (config and has_adapter):
            missing = ADAPTER_WEIGHTS if config else ADAPTER_CONFIG
            log.warning("Serving %s without its adapter, which has no %s", source.name, missing)
            return source
        log.warning("%s holds a model and a LoRA adapter. Serving the two merged", source.name)
        base = source
    elif not isinstance(base_name := config.get("base_model_name_or_path"), str) or not base_name:
        raise OctavoError(f"{source.name} is an adapter, but its {ADAPTER_CONFIG} names no base.")
    else:
        try:
            base = _checked(_find(base_name, config.get("revision")))
        except OctavoError as error:
            raise OctavoError(
                f"{error} It is the base_model_name_or_path in {source.folder / ADAPTER_CONFIG}."
            ) from error
    if isinstance(base, GgufSource) or base.is_openvino_ir:
        raise OctavoError(f"The adapter {source.name} needs a base with safetensors weights.")
    return AdapterSource(source.name, source.folder, source.on_hub, source.stamps, base=base)


def _has(source: Source, name: str) -> bool:
    if (source.folder / name).exists() or not source.on_hub:
        return (source.folder / name).exists()
    with contextlib.suppress(OctavoError), using_hub(source.name, None):  # if offline, it has not
        return huggingface_hub.file_exists(source.name, name, revision=source.folder.name)
    return False


def _checked(source: Source) -> Source:
    if not isinstance(source, GgufSource) and not source.read_json("config.json"):
        raise OctavoError(f"{source.name} has no config.json, so it is not a Hugging Face model.")
    return source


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
    if tag or (files and not source.has_weights and not (folder / ADAPTER_WEIGHTS).exists()):
        return GgufSource(name, folder, on_hub=False, parts=choose(name, files, tag))
    return source


def _on_hub(name: str, revision: str | None, tag: str | None) -> Source:
    may_be_gguf = tag or "gguf" in name.lower()  # a repository so named may have a config.json too
    if cached := _cached(name, revision):
        if not tag and (cached.has_weights if may_be_gguf else _has_config(cached)):
            return cached
        if matching(files := gguf_files_in(cached.folder), tag or USUAL_TAG):
            return _in_repository(cached, files, tag)
    try:
        source = Source(name, download(name, revision, METADATA_FILES), on_hub=True)
        if not may_be_gguf and _has_config(source):
            return source
        with using_hub(name, revision):
            files = huggingface_hub.list_repo_files(name, revision=source.folder.name)
    except OctavoError:
        if not (cached and matching(files, tag)):
            raise
        source = cached
    return _in_repository(source, files, tag)


def _cached(name: str, revision: str | None) -> Source | None:
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=[], local_files_only=True
        )
    except (OSError, ValueError):  # downloading reports a name that makes no sense
        return None
    return Source(name, Path(folder), on_hub=True)


def _has_config(source: Source) -> bool:
    return any((source.folder / name).exists() for name in ("config.json", ADAPTER_CONFIG))


def _in_repository(source: Source, files: list[str], tag: str | None) -> Source:
    has_safetensors = source.has_weights or any(name.endswith(".safetensors") for name in files)
    if tag or (matching(files, None) and not has_safetensors):
        parts = choose(source.name, files, tag)
        return GgufSource(source.name, source.folder, on_hub=True, parts=parts)
    return source
