"""A request's constraint as an llguidance grammar. The gateway checks it; the worker follows it."""

import llguidance

from octavo.messages import Constraint

# JSON allows any amount of white space, and small models will fill a whole reply with it.
_WHITE_SPACE = r"[\x20\x0A]{1,2}[\x20\x09]{0,16}"


def grammar_source(constraint: Constraint) -> str:
    """Raises ValueError for a source that cannot be parsed."""
    if constraint.kind == "json_schema":
        return llguidance.LLMatcher.grammar_from_json_schema(
            constraint.source, overrides={"whitespace_pattern": _WHITE_SPACE}
        )
    return llguidance.grammar_from(constraint.kind, constraint.source)
