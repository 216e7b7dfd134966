"""From a user's JSON Schema to the one that is enforced."""

from typing import Any

Schema = dict[str, Any]

_UPPER_BOUNDS = {"maxItems": 1, "maxProperties": 1, "maxLength": 1024}  # the most in one token


def enforceable(schema: Schema | bool, *, strict: bool, max_tokens: int, param: str) -> Schema:
    """An upper bound that no reply of `max_tokens` could reach is no bound."""

    def rewrite(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(rewrite, node))
        if not isinstance(node, dict):
            return node
        return {
            name: value if name in ("const", "enum") else rewrite(value)
            for name, value in node.items()
            if not (name in _UPPER_BOUNDS and isinstance(value, int))
            or value < max_tokens * _UPPER_BOUNDS[name]
        }

    result: Schema = rewrite(schema if isinstance(schema, dict) else {"allOf": [schema]})
    return result
