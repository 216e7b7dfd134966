"""Shows a download's progress as Octavo's own, in place of the Hugging Face client's bars."""

import contextlib
from collections.abc import Iterator
from typing import Any

from huggingface_hub.utils.tqdm import tqdm
from pydantic import ByteSize

from octavo.diagnostics.logs import watching

_QUIET_S = 2  # most calls fetch a few small files, or find them on disk


@contextlib.contextmanager
def download_progress(name: str) -> Iterator[Any]:
    """Yields a `tqdm_class` for the client."""
    counters: list[Any] = []  # of bytes received, and of bytes written

    class Counter(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self.done = 0.0
            if options.get("unit") == "B":
                counters.append(self)

        def update(self, n: float | None = 1) -> None:
            self.done += n or 0

    def measure() -> tuple[float, float]:
        return max(((each.done, each.total or 0) for each in counters), default=(0, 0))

    def size(count: float) -> str:
        return ByteSize(int(count)).human_readable(separator=" ")

    with watching(f"Downloading {name}", measure, size, _QUIET_S):
        yield Counter
