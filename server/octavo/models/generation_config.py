"""`generation_config.json`, which is often edited by hand, and whose types nothing checks."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from octavo.diagnostics.errors import OctavoError
from octavo.models.source import Source

GENERATION_CONFIG = "generation_config.json"

_Probability = Annotated[float, Meta(ge=0, le=1)]
_SAMPLING_TYPES = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_p": _Probability,
    "top_k": Annotated[int, Meta(ge=-1, lt=2**31)],
    "min_p": _Probability,
    "repetition_penalty": Annotated[float, Meta(ge=0.01, le=100)],
}


def read_generation_config(
    source: Source, warn: Callable[[str], None]
) -> tuple[dict[str, Any], list[int]]:
    """Sampling defaults and EOS ids. What makes no sense is left out, so that the model loads."""
    try:
        given = source.read_json(GENERATION_CONFIG)
    except OctavoError as error:
        warn(f"Ignoring the model's sampling defaults and EOS ids. {error}")
        given = {}

    def converted(name: str, value: object, kind: Any) -> Any:
        try:
            return msgspec.convert(value, kind | None, strict=False)  # 40.0 and "40" are 40
        except msgspec.ValidationError as error:
            warn(f"Ignoring {name}: {value!r} in {GENERATION_CONFIG}. {error}")
            return None

    defaults = {
        name: value
        for name, kind in _SAMPLING_TYPES.items()
        if (value := converted(name, given.get(name), kind)) is not None
    }
    ends = [converted("eos_token_id", end, int) for end in as_list(given.get("eos_token_id"))]
    return defaults, [end for end in ends if end is not None]


def as_list(ids: Any) -> list[Any]:
    """From none, one, or lists of them."""
    if isinstance(ids, list):
        return [item for part in ids for item in as_list(part)]
    return [] if ids is None else [ids]
