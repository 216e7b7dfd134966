"""Reads a call's arguments, in any format's notation, and passes them on as JSON as they come.

What has only one reading is accepted: single quotes, bare keys, `True`, a raw line break in a
string, a trailing comma, a missing last brace. What the token limit cut off is never completed.
"""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

import regex

from octavo.protocol.schemas import Schema
from octavo.text.cursor import GAP, NEVER, Cursor, Pattern, Reading, Sink, loosely
from octavo.text.formats import GEMMA_QUOTE, Tags, to_json

SPACE = re.compile(r"\s*")
SPACE_OR_COMMA = re.compile(r"[\s,]*")

_BARE_KEY = re.compile(r"""[^:=,{}()\[\]"'<\n]*""")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPE = regex.compile(r"""\\(?:["\\/bfnrt']|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2})""")
_GEMMA_QUOTE = regex.compile(regex.escape(GEMMA_QUOTE))
_NOTHING = regex.compile(NEVER)
_TYPE_NAMES = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean"}
_MOST_SCHEMAS = 200  # to look at for one argument's type


def _quoting(emit: Sink) -> Sink:
    return lambda text: emit(json.encoder.encode_basestring(text)[1:-1])


def read_string(cursor: Cursor, emit: Sink) -> Reading[bool]:
    """False if none begins here, or it never ends."""
    quote, emit_text = (yield from cursor.next_character()), _quoting(emit)
    if quote == "<" and (yield from cursor.match(_GEMMA_QUOTE)):
        emit('"')
        yield from cursor.until(_GEMMA_QUOTE, emit_text)
        is_closed = bool(cursor.take(len(GEMMA_QUOTE)))
    elif quote in _PLAIN:
        cursor.take(1)
        emit('"')
        while True:
            yield from cursor.stream(_PLAIN[quote], emit_text)
            if (yield from cursor.next_character()) != "\\":
                break
            if escape := (yield from cursor.match(_ESCAPE)):
                emit("'" if escape[0] == "\\'" else escape[0].replace("x", "u00"))
            else:
                emit_text(cursor.take(1))
        is_closed = bool(cursor.take(1))
    else:
        return False
    if is_closed:
        emit('"')
    return is_closed


def read_key(cursor: Cursor, emit: Sink) -> Reading[bool]:
    """With the colon or equals sign after it."""
    if key := (yield from cursor.run(_BARE_KEY)).strip():
        emit(to_json(key))
    elif not (yield from read_string(cursor, emit)):
        return False
    yield from cursor.run(SPACE)
    if (yield from cursor.next_character()) not in (":", "="):
        return False
    cursor.take(1)
    yield from cursor.run(SPACE)
    return True


def read_value(
    cursor: Cursor, emit: Sink, end: Pattern = _NOTHING, is_call: bool = False
) -> Reading[bool]:
    """False at a fault. `end` closes what is open. A Python call's brackets make an object."""
    closers: list[str] = []
    comma = ""
    while True:
        yield from cursor.run(SPACE_OR_COMMA)
        first = yield from cursor.next_character()
        if closers and first in ("}", "]", ")"):
            if first != ")" and first != closers[-1]:
                return False
            cursor.take(1)
            emit(closers.pop())
        elif comma and first in ("", "<") and (not first or (yield from cursor.peek(end))):
            if not first and cursor.is_cut:
                return False
            emit("".join(reversed(closers)))
            return True
        else:
            emit(comma)
            if closers and closers[-1] == "}":
                if not (yield from read_key(cursor, emit)):
                    return False
                emit(": ")
                first = yield from cursor.next_character()
            if first in ("{", "[", "("):
                is_object = cursor.take(1) == "{" or (is_call and not closers)
                emit("{" if is_object else "[")
                closers.append("}" if is_object else "]")
                comma = ""
                continue
            if word := (yield from cursor.run(_WORD)):
                emit(_CONSTANTS.get(word.lower(), word))
                if not (word.lower() in _CONSTANTS or _NUMBER.fullmatch(word)):
                    return False
            elif not (yield from read_string(cursor, emit)):
                return False
        if not closers:
            return True
        comma = ", "


def as_json(text: str) -> str | None:
    """`None` unless all of the text is one whole value."""
    cursor, pieces = Cursor(), list[str]()
    cursor.add(text.strip())
    cursor.is_final = cursor.is_cut = True
    try:
        next(read_value(cursor, pieces.append))
    except StopIteration as end:
        if end.value and not cursor.has_unread:
            return "".join(pieces)
    return None


def _type_of(value: str) -> str:
    return "null" if value == "null" else _TYPE_NAMES.get(value[0], "number")


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names, with "number" for "integer". Empty if it names none."""
    types, pending = set[str](), [schema]
    for _ in range(_MOST_SCHEMAS):
        if not pending:
            break
        if not isinstance(node := pending.pop(), dict):
            continue
        if named := node.get("type"):
            types.update(str(name).lower() for name in _listed(named))
        elif "const" in node or "enum" in node:
            values = [node["const"]] if "const" in node else _listed(node["enum"])
            types.update(_type_of(to_json(value)) for value in values)
        else:
            for keyword in "anyOf", "oneOf", "allOf":
                pending += _listed(node.get(keyword))
            if isinstance(path := node.get("$ref"), str):
                pending.append(functools.reduce(_member, path.split("/")[1:], root))
    return {"number" if name == "integer" else name for name in types}


def _listed(value: Any) -> list[Any]:
    return value[:_MOST_SCHEMAS] if isinstance(value, list) else [value]


def _member(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


@dataclass(frozen=True)
class TagReader:
    key: Pattern
    value_end: Pattern  # with what follows it, since a value may hold the closing tag itself
    null: Pattern
    end: Pattern
    says_types: bool

    @classmethod
    def of(cls, tags: Tags, call_end: str) -> "TagReader":
        """Only the white space that the format itself puts around a value is dropped."""

        def key(text: str) -> str:
            return f"{loosely(text)}(?:{regex.escape(text[len(text.rstrip()) :])})?"

        keys = key(tags.key) + (f"|(?P<other>{key(tags.other_key)})" if tags.other_key else "")
        space = regex.escape(tags.end[: len(tags.end) - len(tags.end.lstrip())])
        end = f"(?:{space})?{loosely(tags.end)}"
        value_end = rf"{end}{GAP}(?:{keys}|{call_end}|\Z)|(?:{space})?(?:{call_end}{GAP}){{1,2}}\Z"
        patterns = keys, value_end, f"(?:null|None)(?:{value_end})", end
        return cls(*map(regex.compile, patterns), bool(tags.other_key))  # type: ignore[call-arg]

    def read(self, cursor: Cursor, emit: Sink, schema: Schema) -> Reading[bool]:
        emit("{")
        comma = ""
        while key := (yield from cursor.match(self.key)):
            name = key["key"].strip()
            emit(f"{comma}{to_json(name)}: ")
            types = types_of(_member(schema.get("properties"), name), schema)
            if self.says_types:
                types = set() if key["other"] else {"string"}
            if not (yield from self._read_value(cursor, emit, types)):
                return False
            yield from cursor.match(self.end)
            yield from cursor.run(SPACE)
            comma = ", "
        if cursor.is_cut and not cursor.has_unread:
            return False
        emit("}")
        return True

    def _read_value(self, cursor: Cursor, emit: Sink, types: set[str]) -> Reading[bool]:
        is_null = "null" in types and (yield from cursor.peek(self.null))
        if types - {"null"} == {"string"} and not is_null:
            emit('"')
            if is_whole := bool((yield from cursor.until(self.value_end, _quoting(emit)))):
                emit('"')
            return is_whole
        pieces: list[str] = []
        is_whole = bool((yield from cursor.until(self.value_end, pieces.append)))
        text = "".join(pieces)
        value = as_json(text)
        could_be_text = not types or "string" in types
        if (
            not value
            or (could_be_text and _type_of(value) == "string")
            or ("string" in types and _type_of(value) not in types)
        ):
            value = to_json(text)
        emit(value if is_whole else text)
        return is_whole
