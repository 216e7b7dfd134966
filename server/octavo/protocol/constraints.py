"""A request's constraint as an llguidance grammar. The gateway checks it; the worker follows it."""

from typing import Any

import llguidance

from octavo.protocol.messages import Constraint

# One line. JSON allows any amount of white space, and small models will fill a reply with it.
JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


def grammar_source(constraint: Constraint) -> str:
    """Raises ValueError for a source that cannot be parsed."""
    if constraint.kind == "json_schema":
        return llguidance.LLMatcher.grammar_from_json_schema(
            constraint.source, overrides=JSON_LAYOUT
        )
    return llguidance.grammar_from(constraint.kind, constraint.source)
