"""What the disk cache holds: whose each entry is, whether it is in use, and which can go.

A process that uses an entry has a shared lock on its manifest. One that builds or removes it has
the lock file beside it.
"""

import contextlib
import fcntl
import glob
import logging
import os
import shutil
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

MANIFEST = "hashes.json"
_ORIGIN = "origin.json"  # its time of change is that of the entry's last use
_OTHER_INSTALL_S = 24 * 3600  # two versions of Octavo that share a cache must not undo each other


class Origin(msgspec.Struct, frozen=True):
    model: str  # a Hugging Face id, or an absolute path
    revision: str | None  # as it was asked for
    kind: str
    version: str  # of the model's files

    @property
    def purpose(self) -> object:
        """An entry replaces older ones with the same."""
        return self.model, self.revision, self.kind


@dataclass(frozen=True)
class Entry:
    folder: Path
    origin: Origin | None  # None if it is unfinished, or from an earlier release
    built_at: float
    used_at: float

    @property
    def is_in_use(self) -> bool:
        with _claim(self.folder) as is_ours:
            return not is_ours

    def replaces(self, other: "Entry") -> bool:
        purposes = [each.origin and each.origin.purpose for each in (self, other)]
        return self.built_at > other.built_at and purposes[0] == purposes[1] is not None

    def remove(self) -> bool:
        """Unless it is in use."""
        with _claim(self.folder) as is_ours:
            if is_ours:
                (self.folder / MANIFEST).unlink(missing_ok=True)  # first, in case of a kill
                shutil.rmtree(self.folder)
                _lock_file(self.folder).unlink(missing_ok=True)
            return is_ours


def entries_in(models_dir: Path, prefix: str = "") -> list[Entry]:
    found = []
    for folder in sorted(models_dir.glob(f"{glob.escape(prefix)}*-{'[0-9a-f]' * 16}*/")):
        with contextlib.suppress(FileNotFoundError):  # it has just been removed
            found.append(_read(folder))
    return found


def _read(folder: Path) -> Entry:
    try:
        origin = msgspec.json.decode((folder / _ORIGIN).read_bytes(), type=Origin)
        return Entry(folder, origin, *((folder / f).stat().st_mtime for f in (MANIFEST, _ORIGIN)))
    except (OSError, msgspec.DecodeError):
        return Entry(folder, None, 0, folder.stat().st_mtime)


def hold(folder: Path, owner: object) -> None:
    """Keeps an entry from being removed for as long as `owner` lives."""
    with contextlib.suppress(OSError):  # there is no entry yet, or no locks on this file system
        manifest = os.open(folder / MANIFEST, os.O_RDONLY)
        weakref.finalize(owner, os.close, manifest)
        fcntl.flock(manifest, fcntl.LOCK_SH)


def note_use(folder: Path, origin: Origin) -> None:
    """Also removes the entries that this one has replaced. The cache may be read-only."""
    with contextlib.suppress(OSError):
        if _read(folder).origin:
            (folder / _ORIGIN).touch()
        else:
            (folder / _ORIGIN).write_bytes(msgspec.json.encode(origin))
        entry = _read(folder)
        for other in entries_in(folder.parent, folder.name.rpartition("-")[0]):
            is_stale = other.used_at < time.time() - _OTHER_INSTALL_S
            if other.origin:
                is_spent = entry.replaces(other) and (
                    is_stale or other.origin.version != origin.version
                )
            else:
                is_spent = is_stale
            if is_spent and other.remove():
                log.info("Removed %s, which a newer entry has replaced", other.folder)


@contextlib.contextmanager
def building(folder: Path, may_wait: bool = True) -> Iterator[int]:
    """Yields the descriptor of the entry's lock file, once it is locked."""
    path = _lock_file(folder)
    while True:
        with path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if may_wait else fcntl.LOCK_NB))
            if path.exists() and os.path.samestat(path.stat(), os.fstat(lock.fileno())):
                yield lock.fileno()  # and not one that was removed during the wait
                return


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name.removesuffix('.partial')}.lock")


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[bool]:
    """Whether no other process uses or builds the entry. If so, none will until this ends."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(building(folder, may_wait=False))
            with contextlib.suppress(FileNotFoundError):
                manifest = stack.enter_context((folder / MANIFEST).open("r+b"))
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            is_ours = False
        else:
            is_ours = True
        yield is_ours
