"""Log lines: readable on a terminal, or JSON. Pass fields as `extra={"fields": {...}}`."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

from octavo.diagnostics.errors import OctavoError

_PROGRESS_LINE_S = 20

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


@contextmanager
def progress(task: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields a function to call `total` times. A terminal gets a bar, and a log gets lines."""
    from rich.console import Console
    from rich.progress import Progress

    log, started = logging.getLogger(__name__), time.monotonic()
    logged, done = started, 0

    def advance() -> None:
        nonlocal logged, done
        bar.advance(bar_id)
        done += 1
        if bar.disable and time.monotonic() > logged + _PROGRESS_LINE_S:
            log.info("%s: %d of %d", task, done, total)
            logged = time.monotonic()

    log.info("%s", task)
    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        bar_id = bar.add_task(task, total=total)
        yield advance
    log.info("%s took %.1f s", task, time.monotonic() - started)
