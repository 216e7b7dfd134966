"""Grammars that let a model think, and then hold it to valid calls or a valid answer."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import llguidance
import msgspec

from octavo.protocol.constraints import choice_regex, json_rule
from octavo.protocol.messages import Constraint
from octavo.protocol.schemas import Schema
from octavo.text.arguments import types_of
from octavo.text.formats import (
    GEMMA_QUOTE,
    MARKER,
    CallFormat,
    Phase,
    ReplyFormat,
    Tags,
    fill,
    to_json,
)
from octavo.text.vocabulary import Vocabulary

_FIELDS = {"$id": "/[a-zA-Z0-9]{9}/", "$index": "/[0-9]{1,3}/"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$defs", "$schema"}
_ANYTHING = "(?s:.*)"
# Beyond these, a tool's arguments are left as one JSON object.
_MOST_DEPTH = 16
_MOST_COPIED_CHARACTERS = 50_000


class _NeedsJson(Exception):
    """The notation cannot enforce this schema. Parsers take JSON in its place."""


def _pattern(text: str) -> str:
    return llguidance.regex_to_lark(choice_regex([text]), "")


def _first_marker(text: str) -> str:
    found = MARKER.match(text := text.strip().partition("$")[0])
    return found[0] if found else text


def marker_tokens(form: ReplyFormat, vocabulary: Vocabulary) -> dict[str, int]:
    """The added tokens in a format's markers."""
    texts = "\0".join(form.texts)
    return {token: n for token, n in vocabulary.added_ids.items() if token in texts}


class _Rules:
    """A Lark grammar in the making. Methods return expressions."""

    def __init__(self, form: ReplyFormat, vocabulary: Vocabulary) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        # llguidance matches these by id, and never as text.
        self._ids = {
            token: n
            for token, n in marker_tokens(form, vocabulary).items()
            if n in vocabulary.special_ids or (token[0], token[-1]) == ("<", ">")
        }
        units = sorted([*self._ids, *_FIELDS], key=len, reverse=True)
        self._units = re.compile(f"({'|'.join(map(re.escape, units))})")

    def define(self, body: str, prefix: str = "rule") -> str:
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self._names)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def literal(self, text: str) -> str:
        return " ".join(
            (_FIELDS.get(piece) or f"<[{self._ids[piece]}]>") if n % 2 else to_json(piece)
            for n, piece in enumerate(self._units.split(text))
            if piece
        )

    def text(self, without: Iterable[str], then: str = "", shape: str = f"/{_ANYTHING}/") -> str:
        """Free text and then a marker. They are one terminal, since the lexer is greedy."""
        if spelled := "|".join(_pattern(_first_marker(marker)) for marker in without):
            shape += f" & ~/{_ANYTHING}({spelled}){_ANYTHING}/"
        lead = self._units.split(then)[0]
        terminal = self.define(f"({shape}) {self.literal(lead)}", "TEXT")
        return f"{terminal} {self.literal(then[len(lead) :])}"


class _Arguments:
    """One tool's arguments in a format's notation."""

    def __init__(self, rules: _Rules, form: CallFormat, schema: Schema) -> None:
        self._rules, self._notation, self._schema = rules, form.arguments, schema
        self._copied = 0

    def rule(self) -> str:
        if self._notation != "json":
            try:
                return self._object(self._schema, 0)
            except _NeedsJson:
                pass
        whole = self._rules.define(json_rule(self._schema))
        return f'"(**" {whole} ")"' if self._notation == "python" else whole

    def _object(self, schema: Schema, depth: int) -> str:
        properties, required = schema.get("properties", {}), set(schema.get("required", ()))
        is_closed = schema.get("additionalProperties") is False and required <= properties.keys()
        if not (is_closed and _has_only(schema, "properties", "required", "additionalProperties")):
            raise _NeedsJson
        names = [name for name in properties if properties[name] is not False]
        if not all(re.fullmatch(r"[\w.-]{1,256}", name) for name in names):
            raise _NeedsJson
        rules, notation = self._rules, self._notation
        if isinstance(notation, Tags):
            return " ".join(
                f"({self._tagged(notation, name, properties[name], 0)})"
                + "?" * (name not in required)
                for name in names
            )
        opener, sign, comma, closer = ("(", "=", ", ", ")") if notation == "python" else "{:,}"
        first = rest = ""  # what may come from here on, before any argument and after one
        for name in reversed(sorted(names) if notation == "gemma" else names):
            value = rules.define(self._value(properties[name], depth + 1))
            as_first, as_later = (
                f"{rules.literal(lead + name + sign)} {value}" for lead in ("", comma)
            )
            if name in required:
                first, rest = f"{as_first} {rest}", f"{as_later} {rest}"
            else:
                first = f"{as_first} {rest} | {first}" if first else f"({as_first})?"
                rest = f"({as_later})? {rest}"
            first, rest = rules.define(first), rules.define(rest)
        return f'"{opener}" {first} "{closer}"'

    def _tagged(self, tags: Tags, name: str, schema: Any, depth: int) -> str:
        rules, types = self._rules, types_of(schema, self._schema)
        if depth > _MOST_DEPTH:
            raise _NeedsJson
        if types and "string" not in types:
            key = rules.literal(fill(tags.other_key or tags.key, key=name))
            return f"{key} {self._json(schema)} {rules.literal(tags.end)}"
        if text := self._string(schema, tags.end):
            return f"{rules.literal(fill(tags.key, key=name))} {text}"
        self._spend(len(name) + 100)
        return " | ".join(
            self._tagged(tags, name, option, depth + 1) for option in self._options(schema)
        )

    def _value(self, schema: Any, depth: int) -> str:
        """In Python's or Gemma's notation, as far as that can go, and then in JSON."""
        rules = self._rules
        if self._notation == "python":
            is_flag = _has_only(schema, "type") and types_of(schema, {}) == {"boolean"}
            return '"True" | "False"' if is_flag else self._json(schema)
        types = types_of(schema, self._schema)
        if depth > _MOST_DEPTH or not types & {"string", "array", "object"}:
            return self._json(schema)
        try:
            self._spend(100)
            if text := self._string(schema, GEMMA_QUOTE):
                return f"{rules.literal(GEMMA_QUOTE)} {text}"
            if schema.get("type") == "object":
                return self._object(schema, depth)
            if schema.get("type") == "array" and _has_only(schema, "items"):
                item = rules.define(self._value(schema.get("items", True), depth + 1))
                return f'"[" ({item} ("," {item})*)? "]"'
            return " | ".join(self._value(option, depth + 1) for option in self._options(schema))
        except _NeedsJson:
            return self._json(schema)

    def _string(self, schema: Any, end: str) -> str:
        """A bare string and its end. Empty if the schema is not simply a string's."""
        schema = _as_dict(schema)
        if schema.get("type", "string") != "string":
            return ""
        if _has_only(schema, "minLength", "maxLength"):
            bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            return self._rules.text([end], end, f"/(?s:.{{{bounds}}})/")
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        is_choice = _has_only(schema, "const") or _has_only(schema, "enum")
        if is_choice and values and all(isinstance(value, str) for value in values):
            return self._rules.text([end], end, f"/({'|'.join(map(_pattern, values))})/")
        return ""

    def _options(self, schema: Schema) -> list[Any]:
        """The schemas of which a value must match one."""
        if isinstance(types := schema.get("type"), list):
            return [schema | {"type": name} for name in types]
        if not types and _has_only(schema, "anyOf") and "anyOf" in schema:
            return list(schema["anyOf"])
        if not types and _has_only(schema, "$ref") and "$ref" in schema:
            return [self._schema["$defs"][schema["$ref"].removeprefix("#/$defs/")]]
        raise _NeedsJson

    def _json(self, schema: Any) -> str:
        schema = _as_dict(schema)
        if '"$ref"' in json.dumps(schema):
            schema = schema | {"$defs": self._schema.get("$defs", {})}
        self._spend(len(rule := json_rule(schema)))
        return self._rules.define(rule)

    def _spend(self, characters: int) -> None:
        self._copied += characters
        if self._copied > _MOST_COPIED_CHARACTERS:
            raise _NeedsJson


def _as_dict(schema: Schema | bool) -> Schema:
    if schema is False:
        raise _NeedsJson
    return {} if schema is True else schema


def _has_only(schema: Any, *keywords: str) -> bool:
    return isinstance(schema, dict) and schema.keys() <= {"type", *keywords, *_NOTES}


def _calls(rules: _Rules, form: CallFormat, tools: Mapping[str, Schema], parallel: bool) -> str:
    """All that follows an opener."""
    call = rules.define(
        " | ".join(
            f"{rules.literal(fill(form.head, name=name))} {_Arguments(rules, form, schema).rule()} "
            + rules.literal(fill(form.tail, name=name))
            for name, schema in tools.items()
        )
    )
    separator = form.separator if parallel else None
    more = "" if separator is None else f"({rules.literal(separator)} {call})*"
    return rules.define(f"{call} {more} {rules.literal(form.closer)}")


def reply_grammar(
    form: ReplyFormat,
    vocabulary: Vocabulary,
    phase: Phase,
    *,
    answer: Constraint | None,
    tools: Mapping[str, Schema],
    must_call: bool = False,
    parallel: bool = True,
) -> Constraint:
    """With no `answer`, any text is one. `tools` have schemas that can be enforced."""
    thought, calls = form.thought, form.calls
    if answer and not calls and not (thought and _is_framed(form, phase)):
        return answer
    rules, options = _Rules(form, vocabulary), []
    wraps = thought and phase != "answer" and (thought.always_wraps or phase != "start")
    opener, closer = (thought.answer_opener, thought.answer_closer) if thought else ("", "")
    body = "answer"
    if calls:
        rest, openers = _calls(rules, calls, tools, parallel), [calls.opener, *calls.other_openers]
        inner = [text for text in openers if calls.is_unmistakable(text)]
        marks = [text + calls.head for text in inner]
        is_bare = "" in openers and calls.is_object
        shape = f"/{_ANYTHING}/" + rf" & ~/\s*(\[\s*)?\{{{_ANYTHING}/" * is_bare
        if thought and phase == "start":  # or the lexer would take a thought for free text
            shape += f" & ~/{_pattern(thought.opener.strip())}{_ANYTHING}/"
        if must_call:
            options.append(f"{rules.literal(calls.opener)} {rest}")
        elif answer or (thought and thought.always_wraps):
            options += [f"{rules.literal(text)} {rest}" for text in openers]
        else:
            options += [f"{rules.text(marks, text, shape)} {rest}" for text in inner if text]
            options += [rest] * is_bare
        if not (answer or must_call):
            body = rules.text(marks, shape=shape)
    if not must_call:
        wrapped = f"{rules.literal(opener)} {body} {rules.literal(closer if answer else '')}"
        options.append(wrapped if wraps else body)
        if opener and not wraps and phase == "start":  # which a thought may yet call for
            options.append(wrapped)
    start = rules.define(" | ".join(options))
    if thought and phase in ("start", "thought"):
        thinking = rules.text([thought.closer], thought.closer.strip()) + r" /\n{1,2}/?"
        if phase == "start":
            thinking = f"({rules.literal(thought.opener.rstrip())} {thinking})?"
        start = f"{thinking} {start}"
    source = "\n".join([f"start: {start}", *rules.lines])
    return (
        msgspec.structs.replace(answer, frame=source) if answer else Constraint("grammar", source)
    )


def _is_framed(form: ReplyFormat, phase: Phase) -> bool:
    """Whether anything may still come before the answer."""
    wraps = bool(form.thought and form.thought.answer_opener)
    return phase in ("start", "thought") or (phase == "after_thought" and wraps)
