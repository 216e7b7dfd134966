"""`octavo cache`: see what is in --cache-dir, and make room there."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from octavo.backends.plan import size_text
from octavo.diagnostics.errors import OctavoError
from octavo.models.entries import Entry, entries_in

_DAY_S = 24 * 3600


def show(cache_dir: Path) -> None:
    entries = entries_in(cache_dir / "models")
    table = Table(
        "Model", "Revision", "Entry", "Size", "Last used", "State", box=None, pad_edge=False
    )
    for entry in sorted(entries, key=lambda entry: (_name(entry), entry.built_at)):
        origin = entry.origin
        cells = (
            _name(entry),
            (origin and origin.revision) or "",
            origin.kind if origin else "",
            size_text(_size(entry.folder)),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used_at)),
            "in use" if _is_in_use(entry) else _why_spent(entry, entries),
        )
        table.add_row(*map(Text, cells))
    if entries:
        Console(width=1000).print(table)  # names are for copying, so they are never cut
    models, code = _sizes(cache_dir)
    click.echo(
        f"{cache_dir} holds {size_text(models)} of models and {size_text(code)} of "
        "compiled code. Downloads are apart: see `hf cache ls`."
    )


def prune(cache_dir: Path, unused_days: float | None) -> None:
    entries = entries_in(cache_dir / "models")
    oldest = 0 if unused_days is None else time.time() - unused_days * _DAY_S
    with _freeing(cache_dir):
        for entry in entries:
            reason = _why_spent(entry, entries) or (
                "not used lately" if entry.used_at < oldest else ""
            )
            if reason and entry.remove():
                click.echo(f"Removed {_described(entry)}: {reason}")
        for folder in cache_dir.glob("kernels/*/"):
            files = sorted(folder.glob("*-*.*"), key=lambda file: file.stat().st_mtime)
            newest = {file.name.rpartition("-")[0]: file for file in files}
            for file in set(files) - set(newest.values()):
                file.unlink(missing_ok=True)


def remove(cache_dir: Path, names: tuple[str, ...]) -> None:
    entries = entries_in(cache_dir / "models")
    for name in names:
        if not any(_is_named(entry, name) for entry in entries):
            raise OctavoError(f"{cache_dir} has nothing for {name}. See `octavo cache list`.")
    kept = []
    with _freeing(cache_dir):
        for entry in entries:
            if any(_is_named(entry, name) for name in names):
                if entry.remove():
                    click.echo(f"Removed {_described(entry)}")
                else:
                    kept.append(_described(entry))
    if kept:
        raise OctavoError(f"Kept what a running Octavo uses: {', '.join(kept)}. Stop it first.")


@contextlib.contextmanager
def _freeing(cache_dir: Path) -> Iterator[None]:
    before = sum(_sizes(cache_dir))
    try:
        yield
    except OSError as error:
        raise OctavoError(f"Cannot remove {error.filename}: {error.strerror}.") from error
    click.echo(f"Freed {size_text(max(0, before - sum(_sizes(cache_dir))))}")


def _why_spent(entry: Entry, entries: list[Entry]) -> str:
    if not entry.origin:
        return "unfinished, or from an earlier release"
    if any(other.replaces(entry) for other in entries):
        return "replaced"
    model = entry.origin.model
    places = model, model.rpartition(":")[0]  # a folder of GGUF files may have a tag
    return (
        "its model is gone" if os.path.isabs(model) and not any(map(os.path.exists, places)) else ""
    )


def _is_in_use(entry: Entry) -> bool:
    with contextlib.suppress(OSError):  # a cache that cannot be written cannot be asked
        return entry.is_in_use
    return False


def _is_named(entry: Entry, name: str) -> bool:
    if os.path.isabs(model := _name(entry)):
        return os.path.realpath(model) == os.path.realpath(os.path.expanduser(name))
    return model.lower() == name.lower()


def _name(entry: Entry) -> str:
    return entry.origin.model if entry.origin else entry.folder.name


def _described(entry: Entry) -> str:
    return f"{_name(entry)} ({entry.origin.kind})" if entry.origin else _name(entry)


def _sizes(cache_dir: Path) -> tuple[int, int]:
    """Of models, and of compiled code."""
    code = [cache_dir / "kernels", *cache_dir.glob("gaudi-graphs-*")]
    return _size(cache_dir / "models"), sum(map(_size, code))


def _size(folder: Path) -> int:
    """Links to downloads take no room here."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += Path(parent, name).lstat().st_size
    return total
