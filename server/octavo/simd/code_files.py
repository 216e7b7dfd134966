"""The files of the kernel cache: what their names cover, and how damage to them is noticed."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import xxhash

_SOURCE = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from (octavo[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_DIGEST_BYTES = 16


def source_digest(function: Callable[..., Any]) -> str:
    """Covers the function's module, and all of Octavo's that it imports, however indirectly."""
    sources, unread = {}, [function.__module__]
    while unread:
        if (module := unread.pop()) not in sources:
            sources[module] = _source_of(module)
            for parent, names in _IMPORT.findall(sources[module]):
                unread.append(parent)
                if not sources.get(parent, _source_of(parent)):  # a package: these are modules
                    unread += [f"{parent}.{name}" for name in re.findall(r"\w+", names)]
    return xxhash.xxh3_64_hexdigest(repr(sorted(sources.items())).encode())


@functools.cache
def _source_of(module: str) -> str:
    file = _SOURCE.joinpath(*module.split(".")).with_suffix(".py")
    return file.read_text(encoding="utf-8") if file.exists() else ""


def read_checked[Content](file: Path, kind: type[Content]) -> Content | None:
    """None if it is missing or damaged."""
    try:
        stored = file.read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    is_whole = digest == xxhash.xxh3_128_digest(content)
    return msgspec.msgpack.decode(content, type=kind) if is_whole else None


def write_checked(file: Path, value: object) -> None:
    """A full or read-only disk costs a compilation at the next start, and nothing more."""
    content = msgspec.msgpack.encode(value)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            (draft := Path(folder, file.name)).write_bytes(
                xxhash.xxh3_128_digest(content) + content
            )
            draft.replace(file)
