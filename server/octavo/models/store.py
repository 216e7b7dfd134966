"""The disk cache. An entry is a folder that is checked on opening, and rebuilt if damaged.

Entries are built in a process of their own, so that a server never holds the libraries or the
memory that building took.
"""

import contextlib
import hashlib
import logging
import mmap
import os
import pickle
import pkgutil
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import configure_logging, log_apart, logged_model
from octavo.models.entries import MANIFEST, Origin, building, hold, note_use
from octavo.models.source import Source

log = logging.getLogger(__name__)

_PIECE_BYTES = 64 << 20  # hashed apart, so that threads can share a file
_PRINTED_BYTES = 20_000
_HASH_THREADS = 8  # enough to keep up with memory or a fast disk


def code_digest(files: Iterable[Path]) -> str:
    """For an entry's key, so that it is rebuilt when the code that builds it changes."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def ensure_entry(
    settings: Settings, source: Source, kind: str, key: object, builder: str, *arguments: object
) -> Path:
    """The entry's folder. If need be, `builder` ("module:function") fills an empty one first.

    It replaces the model's older entries of that `kind`, which must so cover the user's choices."""
    label = re.sub(r"[^\w.-]", "_", Path(source.name).name)[:80]
    entry = settings.cache_dir / "models" / f"{label}-{kind}-{_digest((source.identity(), key))}"
    hold(entry, settings)
    if _find_damage(entry):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            with building(entry) as lock:
                if damaged := _find_damage(entry):  # or another replica has just built it
                    if entry.exists():
                        log.warning("%s is damaged. Building it again", damaged)
                    with _drafting(entry, source) as draft:
                        logs = settings.log_format, settings.log_level
                        _build(draft, lock, (logs, builder, draft, arguments))
                hold(entry, settings)
        except OSError as error:
            raise OctavoError(
                f"Cannot write to the cache in {settings.cache_dir}: {error.strerror}. "
                "Make room there, as with `octavo cache prune`, or set --cache-dir."
            ) from error
    settings.entries.add(entry)
    place = source.name if source.on_hub else os.path.abspath(os.path.expanduser(source.name))
    note_use(entry, Origin(place, settings.revision, kind, _digest(source.identity())))
    return entry


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _drafting(entry: Path, source: Source) -> Iterator[Path]:
    """An empty folder, which becomes the entry once it has been filled from an unchanged source."""
    source.check_unchanged()
    draft = entry.with_name(f"{entry.name}.partial")
    for stale in entry, draft:
        shutil.rmtree(stale, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        source.check_unchanged()
        _seal(draft).rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _content_hash(path: Path) -> str:
    if path.is_symlink():
        return str(path.readlink())
    total = xxhash.xxh3_128()
    with path.open("rb") as file, ThreadPoolExecutor(_HASH_THREADS) as pool:
        size = os.fstat(file.fileno()).st_size

        def hash_piece(start: int) -> bytes:
            length = min(_PIECE_BYTES, size - start)
            with mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=start) as pages:
                # Weights are then served from these pages, so they are read from disk only once.
                with contextlib.suppress(AttributeError, OSError):  # not Linux, or built without
                    pages.madvise(mmap.MADV_HUGEPAGE)
                piece = xxhash.xxh3_128()
                piece.update(pages)  # unlike the one-shot call, this releases the GIL
                return piece.digest()

        for digest in pool.map(hash_piece, range(0, size, _PIECE_BYTES)):
            total.update(digest)
    return total.hexdigest()


def _find_damage(entry: Path) -> Path | None:
    """The first file that is missing, or not as it was built."""
    path = entry / MANIFEST
    try:
        for name, expected in msgspec.json.decode(path.read_bytes(), type=dict[str, str]).items():
            if _content_hash(path := entry / name) != expected:
                return path
    except (OSError, ValueError):
        return path
    return None


def _seal(draft: Path) -> Path:
    files = [path for path in draft.rglob("*") if not path.is_dir()]
    hashes = {str(path.relative_to(draft)): _content_hash(path) for path in files}
    (draft / MANIFEST).write_bytes(msgspec.json.encode(hashes))
    for path in [draft / MANIFEST, *(path for path in files if not path.is_symlink())]:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # read afresh, a file can be mapped in huge pages
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return draft


def _build(draft: Path, lock: int, job: object) -> None:
    """What the builder's libraries print is shown only if it crashes, or for debugging."""
    command = [sys.executable, "-P", "-m", __name__]
    with open(os.dup(2), "w") as our_log:
        done = subprocess.run(
            command,
            input=pickle.dumps((logged_model.get(), our_log.fileno(), job)),
            capture_output=True,
            # It shares the lock, so that it keeps others out even if this process is killed.
            pass_fds=[lock, our_log.fileno()],
        )
    if printed := done.stderr[-_PRINTED_BYTES:].decode(errors="replace").strip():
        level = logging.ERROR if done.returncode else logging.DEBUG
        log.log(level, "While preparing %s:\n%s", draft.stem, printed)
    if done.stdout:
        raise pickle.loads(done.stdout)
    if done.returncode:
        cause = (
            "was killed, perhaps for lack of memory" if done.returncode < 0 else "failed as above"
        )
        raise OctavoError(f"Preparing {draft.stem} {cause}.")


def _run_builder() -> None:
    """Reads a job from standard input, and writes a foreseen failure to standard output."""
    name, our_log, (logs, builder, draft, arguments) = pickle.load(sys.stdin.buffer)
    logged_model.set(name)
    configure_logging(*logs)
    with open(os.dup(1), "wb") as failure, open(our_log, "w") as stream:
        log_apart(stream)
        os.dup2(2, 1)  # libraries print
        try:
            pkgutil.resolve_name(builder)(draft, *arguments)
        except (OctavoError, OSError) as error:
            if isinstance(error, OSError) and error.errno is None:
                raise
            pickle.dump(error, failure)
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    _run_builder()
