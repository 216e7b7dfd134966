"""From a user's JSON Schema to the one that llguidance enforces.

`cases.py` reads a schema as alternatives, `unions.py` keeps them apart for `oneOf` and `not`, and
`rewriting.py` writes each in the keywords that llguidance has.
"""

import logging

from octavo.diagnostics.errors import BadRequest
from octavo.protocol.schemas.cases import Budget, Reader, Schema, SchemaError
from octavo.protocol.schemas.rewriting import Rewriter

__all__ = ["Budget", "Schema", "enforceable"]

log = logging.getLogger(__name__)

_NAMED_KEYWORDS = 5


def enforceable(
    schema: Schema | bool,
    *,
    strict: bool,
    max_tokens: int,
    param: str,
    name: str = "",
    budget: Budget | None = None,
) -> Schema:
    """What the result admits, `schema` does too, apart from skipped keywords.

    An object with listed properties admits no others, and an upper bound that no reply of
    `max_tokens` could reach is dropped. A keyword that cannot be enforced is refused if `strict`,
    and otherwise skipped and logged. Every `$ref` of the result is to its own `$defs`, and the
    result is not itself a `$ref`. Several schemas of one request share a `budget`, and each has a
    `name`.
    """
    subject = f"{param} ({name})" if name else param
    try:
        rewriter = Rewriter(Reader(schema, budget or Budget()), max_tokens)
        result = rewriter.rewrite()
    except SchemaError as error:
        raise BadRequest(f"{subject}: {error}", param=param) from None
    except RecursionError:
        raise BadRequest(f"{subject}: the schema is nested too deeply.", param=param) from None
    if skipped := ", ".join(list(rewriter.skipped)[:_NAMED_KEYWORDS]):
        if strict:
            advice = "Remove that, or set strict to false to have the rest enforced."
            raise BadRequest(f"{subject}: cannot enforce {skipped}. {advice}", param=param)
        log.warning("%s: not enforcing %s", subject, skipped)
    return result
