"""Reading text that arrives in pieces, with generators that yield when they need more.

Patterns match a bounded length, and nothing else is read twice, so reading takes linear time. No
result depends on how the text was split.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import Any

import regex  # unlike `re`, it can say that more text might match

from octavo.text.formats import MARKER

type Reading[T] = Generator[None, None, T]
Sink = Callable[[str], object]
type Pattern = Any  # of `regex`
type Match = Any

GAP = r"\s{0,64}"
NEVER = r"[^\s\S]"

_PART = re.compile(rf"\$(?:name|key|id|index|any)|{MARKER.pattern}|<?/?\w+|\S")
_FIELDS = {
    "$name": r"(?P<name>[\w.\-]{1,128})",
    "$key": r"(?P<key>[^<>\n]{1,256}?)",
    "$id": r"[\w.:\-]{1,64}",
    "$index": r"\d{1,6}",
    "$any": r"(?:[^<]|<\|(?:channel|constrain)\|>){0,160}",
}


def parts_of(text: str) -> list[str]:
    return [_FIELDS.get(part) or regex.escape(part) for part in _PART.findall(text)]


def loosely(*texts: str) -> str:
    """A pattern for any of these pieces of a format, with any white space inside."""
    return "(?:" + ("|".join(GAP.join(parts_of(text)) for text in texts) or NEVER) + ")"


@functools.cache
def _first_characters(pattern: Pattern) -> re.Pattern[str]:
    """For a pattern that begins with characters that it spells."""
    firsts = [c for c in set(pattern.pattern) if pattern.fullmatch(c, partial=True)]
    return re.compile("|".join(map(re.escape, firsts)) or NEVER)


class Cursor:
    def __init__(self) -> None:
        self.is_final = self.is_cut = False
        self.record: list[str] | None = None  # if set, collects what is read
        self._text, self._at = "", 0

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def has_unread(self) -> bool:
        return self._at < len(self._text)

    def next_character(self) -> Reading[str]:
        """Without reading it. Empty at the end."""
        while self._at == len(self._text) and not self.is_final:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        if self.record is not None:
            self.record.append(text)
        return text

    def peek(self, pattern: Pattern) -> Reading[Match | None]:
        # By default `regex` lets go of the GIL, which the event loop must then wait for.
        while is_open := pattern.fullmatch(self._text, self._at, partial=True, concurrent=False):
            if self.is_final:
                break
            yield
        found = pattern.match(self._text, self._at, concurrent=False)
        if is_open and not found and MARKER.search(self._text, self._at):
            self._at = len(self._text)  # the reply ended within a format's own markers
        return found

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.take(len(found[0]))
        return found

    def stream(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Reads a run, of any length, of what a pattern such as `[a-z]*` matches."""
        while True:
            if (found := characters.match(self._text, self._at)) and found[0]:
                sink(self.take(len(found[0])))
            if self._at < len(self._text) or self.is_final:
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(characters, pieces.append)
        return "".join(pieces)

    def until(self, pattern: Pattern, sink: Sink) -> Reading[Match | None]:
        """Reads up to a match, or else to the end."""
        firsts = _first_characters(pattern)
        while True:
            first = firsts.search(self._text, self._at)
            if count := (first.start() if first else len(self._text)) - self._at:
                sink(self.take(count))
            if first:
                if found := (yield from self.peek(pattern)):
                    return found
                sink(self.take(1))
            elif self.is_final:
                return None
            else:
                yield
