"""Log lines: readable on a terminal, or JSON. Pass fields as `extra={"fields": {...}}`."""

import json
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from datetime import UTC, datetime
from typing import TextIO

from octavo.diagnostics.errors import OctavoError

_PROGRESS_LINE_S = 20
_BAR_S = 0.2

# Where there are several models, the one that this task or process works for.
logged_model = ContextVar("logged_model", default="")


@contextmanager
def about_model(name: str) -> Iterator[None]:
    """Log lines and errors from within say which model they are about, if there is a name."""
    token = logged_model.set(name)
    try:
        yield
    except OctavoError as error:
        if not name:
            raise
        raise OctavoError(f"{name}: {error}") from error
    finally:
        logged_model.reset(token)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    name = logged_model.get()
    return ({"model": name} if name else {}) | getattr(record, "fields", {})


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = _fields(record)
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return (
            f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.message}{pairs}"
        )


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(log_format: str, level: str = "info") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    # Libraries are a level quieter. Their debugging lines could hold a request's text.
    libraries = {"debug": logging.INFO, "error": logging.ERROR}.get(level, logging.WARNING)
    logging.basicConfig(level=libraries, handlers=[handler], force=True)
    logging.getLogger("octavo").setLevel(level.upper())


def log_apart(stream: TextIO) -> None:
    """Sends Octavo's lines and progress there, and leaves standard error to libraries."""
    handler, ours = logging.StreamHandler(stream), logging.getLogger("octavo")
    handler.setFormatter(logging.root.handlers[0].formatter)
    ours.addHandler(handler)
    ours.propagate = False


@contextmanager
def progress(task: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call `total` times."""
    done = 0

    def advance() -> None:
        nonlocal done
        done += 1

    with watching(task, lambda: (done, total if total > 1 else 0)):
        yield advance


@contextmanager
def watching(
    task: str,
    measure: Callable[[], tuple[float, float]],
    amount: Callable[[float], str] = str,
    quiet_s: float = 0,
) -> Iterator[None]:
    """A terminal gets a bar, and a log gets lines. A task that ends within `quiet_s` gets neither.

    `measure` gives how much is done and the total, which is 0 if that is unknown."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    log, started, ended = logging.getLogger(__name__), time.monotonic(), threading.Event()
    stream = next((vars(h)["stream"] for h in logging.getLogger("octavo").handlers), sys.stderr)
    has_bar = stream.isatty() and not logged_model.get()  # several models' bars would collide
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]

    def watch() -> None:
        if quiet_s:
            if ended.wait(quiet_s):
                return
            log.info("%s", task)
        with Progress(
            *columns,
            console=Console(file=stream),
            transient=True,
            disable=not has_bar,
            redirect_stdout=False,  # which is not safe beside other threads
            redirect_stderr=False,
        ) as bar:
            bar_id = bar.add_task(task, total=None)
            while not ended.wait(_BAR_S if has_bar else _PROGRESS_LINE_S):
                done, total = measure()
                so_far = f"{time.monotonic() - started:.0f} s so far"
                text = f"{task}: {f'{amount(done)} of {amount(total)}' if total else so_far}"
                if has_bar:
                    bar.update(bar_id, description=text, completed=done, total=total or None)
                else:
                    log.info("%s", text)

    if not quiet_s:
        log.info("%s", task)
    watcher = threading.Thread(target=copy_context().run, args=[watch], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
    if (seconds := time.monotonic() - started) >= quiet_s:
        log.info("%s took %.1f s", task, seconds)
