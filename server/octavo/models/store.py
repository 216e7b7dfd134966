"""The disk cache. An entry is a folder that is either whole or absent.

Entries are built in a process of their own, so that a server never holds the libraries or the
memory that building took.
"""

import fcntl
import hashlib
import json
import os
import pickle
import pkgutil
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from octavo.config.settings import Settings
from octavo.diagnostics.errors import OctavoError
from octavo.diagnostics.logs import configure_logging
from octavo.models.source import Source

_MANIFEST = "sizes.json"


def code_digest(files: Iterable[Path]) -> str:
    """For an entry's key, so that it is rebuilt when the code that builds it changes."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()


def ensure_entry(
    settings: Settings, source: Source, kind: str, key: object, builder: str, *arguments: object
) -> Path:
    """The entry's folder. If need be, `builder` ("module:function") fills an empty one first."""
    digest = hashlib.sha256(repr((source.identity(), key)).encode()).hexdigest()[:16]
    label = re.sub(r"[^\w.-]", "_", Path(source.name).name)[:80]
    entry = settings.cache_dir / "models" / f"{label}-{kind}-{digest}"
    if _is_whole(entry):
        return entry
    draft = entry.with_name(f"{entry.name}.partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.with_name(f"{entry.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another replica may be building it
            if not _is_whole(entry):
                for stale in entry, draft:
                    shutil.rmtree(stale, ignore_errors=True)
                draft.mkdir()
                try:
                    _build(draft, lock.fileno(), (settings.log_format, builder, draft, arguments))
                    _seal(draft).rename(entry)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise OctavoError(
            f"Cannot write to the cache in {settings.cache_dir}: {error.strerror}. "
            "Make room there, or set --cache-dir."
        ) from error
    return entry


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _MANIFEST}


def _is_whole(entry: Path) -> bool:
    try:
        return bool(json.loads((entry / _MANIFEST).read_bytes()) == _sizes(entry))
    except (OSError, ValueError):
        return False


def _seal(draft: Path) -> Path:
    (draft / _MANIFEST).write_text(json.dumps(_sizes(draft)))
    for path in draft.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # read afresh, a file can be mapped in huge pages
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return draft


def _build(draft: Path, lock: int, job: object) -> None:
    # The builder shares the lock, so that it keeps others out even if this process is killed.
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=pickle.dumps(job), stdout=subprocess.PIPE, pass_fds=[lock])
    if done.stdout:
        raise pickle.loads(done.stdout)
    if done.returncode:
        cause = (
            "was killed, perhaps for lack of memory" if done.returncode < 0 else "failed as above"
        )
        raise OctavoError(f"Preparing {draft.stem} {cause}.")


def _run_builder() -> None:
    """Reads a job from standard input, and writes a foreseen failure to standard output."""
    log_format, builder, draft, arguments = pickle.load(sys.stdin.buffer)
    configure_logging(log_format)
    with open(os.dup(1), "wb") as failure:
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
