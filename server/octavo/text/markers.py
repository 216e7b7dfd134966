"""Finding strings in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerScanner:
    """The result is the same however the text is split."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._held = ""

    def feed(self, text: str) -> tuple[str, str, str]:
        """Like `str.partition`, at the first marker to complete. A possible start is held back."""
        text, self._held = self._held + text, ""
        spans = [(at + len(m), at) for m in self._markers if (at := text.find(m)) >= 0]
        if spans:
            end, start = min(spans)
            return text[:start], text[start:end], text[end:]
        keep = min((_first_start(text, marker) for marker in self._markers), default=len(text))
        self._held = text[keep:]
        return text[:keep], "", ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _first_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that could become `marker` begins."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
