"""Splits a chat reply, as it arrives, into reasoning, content and tool calls.

Each parser gives the same result however the text is divided.
"""

import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from octavo.text.markers import MarkerScanner
from octavo.text.tools import ToolFormat

THINK, END_THINK = "<think>", "</think>"


@dataclass
class CallPart:
    """A call's first part has its id and name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class ReplyParser(Protocol):
    calls: int  # how many have begun

    def feed(self, text: str, final: bool) -> Parts: ...


def _new_call(index: int, name: str, arguments: str) -> CallPart:
    # Mistral's templates insist on ids of nine letters and digits.
    return CallPart(index, arguments, secrets.token_hex(5)[:9], name)


class PlainParser:
    calls = 0

    def feed(self, text: str, final: bool) -> Parts:
        return Parts(content=text)


class ReasoningParser:
    """Takes a leading think block, and hands the rest to another parser."""

    def __init__(self, rest: ReplyParser, opened_by_prompt: bool) -> None:
        self.calls = 0
        self._rest, self._scanner = rest, MarkerScanner([END_THINK])
        self._state = "thinking" if opened_by_prompt else "undecided"
        self._lead = ""

    def feed(self, text: str, final: bool) -> Parts:
        reasoning = ""
        if self._state == "undecided":
            text, self._lead = self._lead + text, ""
            if text.lstrip().startswith(THINK):
                self._state, text = "thinking", text.lstrip().removeprefix(THINK)
            elif THINK.startswith(text.lstrip()) and not final:
                self._lead, text = text, ""
            else:
                self._state = "answering"
        if self._state == "thinking":
            reasoning, end, text = self._scanner.feed(text)
            reasoning += self._scanner.flush() if final else ""
            self._state = "thought" if end else "thinking"
        if self._state == "thought" and (text := text.lstrip()):
            self._state = "answering"
        parts = self._rest.feed(text, final)
        parts.reasoning, self.calls = reasoning, self._rest.calls
        return parts


class ForcedCallParser:
    """Reads what `tools.forced_calls` allows. That is always valid, so arguments can stream."""

    _HEAD = re.compile(r'\{"name": "([^"]*)", "arguments": ')

    def __init__(self) -> None:
        self.calls = 0
        self._held, self._in_call = "", False

    def feed(self, text: str, final: bool) -> Parts:
        parts, lines, self._held = Parts(), (self._held + text).split("\n"), ""
        for number, line in enumerate(lines):
            self._in_call &= number == 0
            head = None if self._in_call else self._HEAD.match(line)
            if not (self._in_call or head):
                self._held = line
                continue
            arguments = line[head.end() :] if head else line
            self._held = ""
            if arguments.endswith("}"):  # it may be the call's own brace
                arguments, self._held = arguments[:-1], "}"
            if head:
                parts.calls.append(_new_call(self.calls, head[1], arguments))
                self.calls, self._in_call = self.calls + 1, True
            elif arguments:
                parts.calls.append(CallPart(self.calls - 1, arguments))
        return parts


class NativeCallParser:
    """Reads a model's own format. A call is held until it is whole; a faulty one stays text."""

    _NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")  # Mistral's later form
    _BETWEEN = re.compile(r"[\s;]*")

    def __init__(self, form: ToolFormat, names: Collection[str], parallel: bool) -> None:
        self.calls = 0
        self._form, self._names, self._parallel = form, names, parallel
        self._opening = MarkerScanner([form.opener])
        self._closing = MarkerScanner([form.closer or form.opener])
        self._opener: str | None = None  # the text that began the call being read
        self._body = self._space = ""
        self._at_start = form.bare

    def feed(self, text: str, final: bool) -> Parts:
        parts = Parts()
        if self._at_start and text.strip():
            self._at_start = False
            if text.lstrip().startswith("{"):
                self._opener = ""
        while text:
            if self._opener is None:
                before, marker, text = self._opening.feed(text)
                self._say(before, parts)
                self._opener = marker or None
            else:
                before, marker, text = self._closing.feed(text)
                self._body += before
                if marker:
                    self._end_call(self._form.closer, parts)
                    self._opener = None if self._form.closer else marker
        if final:
            self._body += self._closing.flush()
            if self._opener is not None:
                self._end_call("", parts)
            self._say(self._opening.flush(), parts)
            parts.content += "" if self.calls else self._space
        return parts

    def _say(self, text: str, parts: Parts) -> None:
        """White space waits for more text, so that what only surrounds calls is dropped."""
        text = self._space + text
        parts.content += (kept := text.rstrip())
        self._space = text[len(kept) :]

    def _end_call(self, closer: str, parts: Parts) -> None:
        body, self._body = self._body, ""
        calls = self._parse(body)
        if not calls:
            self._say(f"{self._opener}{body}{closer}", parts)
        for name, arguments in calls:
            if self._parallel or not self.calls:
                parts.calls.append(_new_call(self.calls, name, arguments))
                self.calls += 1

    def _parse(self, body: str) -> list[tuple[str, str]]:
        calls, body = [], body.strip()
        try:
            while body:
                named = self._NAMED.match(body)
                value, end = json.JSONDecoder().raw_decode(body, named.end() if named else 0)
                body = self._BETWEEN.sub("", body[end:], count=1)
                value = {"name": named[1], "arguments": value} if named else value
                for call in value if isinstance(value, list) else [value]:
                    arguments = call.get("arguments", call.get("parameters", {}))
                    if call["name"] not in self._names or not isinstance(arguments, dict):
                        return []
                    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                    calls.append((call["name"], text.encode().decode()))  # no lone surrogates
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []
        return calls
