"""A request's constraint as an llguidance grammar."""

import json
import re
from collections.abc import Iterable
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from octavo.protocol.messages import Constraint
from octavo.protocol.schemas import Schema

# One line. JSON allows any amount of white space, and small models will fill a reply with it.
JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}

_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")
# An upper bound of ten digits is out of any reply's reach, and overflows llguidance's counters.
_ENDLESS = r"(?P<open>\{\s*\d+\s*,)\s*[1-9]\d{9,}\s*\}"
_ENDLESS_IN_REGEX = re.compile(rf"\\.|{_ENDLESS}")
_ENDLESS_IN_GRAMMAR = re.compile(rf'\\.|"(?:\\.|[^"\\\n])*+"?|{_ENDLESS}')


def json_rule(schema: Schema) -> str:
    """A schema from `enforceable` as part of a Lark grammar, where it keeps its own `$defs`."""
    return "%json " + json.dumps(schema | {"x-guidance": JSON_LAYOUT})


def choice_regex(choices: Iterable[str]) -> str:
    """As one terminal: the parser's work at each token grows with the number of terminals."""
    return "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in choices)


def grammar_source(constraint: Constraint) -> str:
    """Raises ValueError for a source that cannot be parsed. Neither time nor memory is bounded."""
    if constraint.kind == "json_schema" and constraint.frame:
        return f"{constraint.frame}\nanswer: {json_rule(json.loads(constraint.source))}"
    if constraint.kind == "json_schema":
        return llguidance.LLMatcher.grammar_from_json_schema(
            constraint.source, overrides=JSON_LAYOUT
        )
    bounds = _ENDLESS_IN_REGEX if constraint.kind == "regex" else _ENDLESS_IN_GRAMMAR
    source = bounds.sub(
        lambda found: found["open"] + "}" if found["open"] else found[0], constraint.source
    )
    if not constraint.frame:
        return llguidance.grammar_from(constraint.kind, source)
    if constraint.kind == "regex":
        return f"{constraint.frame}\nanswer: /{llguidance.regex_to_lark(source, '')}/"
    return f"{constraint.frame}\nanswer: %lark {{\n{any_to_lark(source)}\n}}"
