"""A JSON body to its request model, or to one message that names each field at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from octavo.diagnostics.errors import BadRequest

_MOST_PROBLEMS = 16
_SHOULD_BE = "Input should be "
_MEDIA = {"image", "image_url", "input_image", "input_audio", "audio_url", "video_url"}
_MEDIA |= {"file", "input_file", "document"}

Model = TypeVar("Model", bound=BaseModel)
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class _Problem:
    path: Path
    reason: str
    """Never repeats the value."""
    is_wrong_type: bool = False
    is_missing: bool = False

    @property
    def param(self) -> str:
        return ".".join(str(part)[:100] for part in self.path)

    @property
    def progress(self) -> tuple[object, ...]:
        """Each member of a union reports an error. The one that got furthest was the one meant."""
        indices = [part for part in self.path if isinstance(part, int)]
        return len(self.path), indices, not (self.is_wrong_type or self.is_missing)


def validate(models: Sequence[type[Model]], body: object) -> Model:
    """As the one of `models` that has most of the body's fields."""
    if not isinstance(body, dict):
        raise BadRequest("The body must be a JSON object.")
    given = {name for name, value in body.items() if value is not None}
    model = max(models, key=lambda model: len(given & model.model_fields.keys()))
    try:
        return model.model_validate(body)
    except ValidationError as error:
        problems = list(_real_causes(error, body))
    message = " ".join(
        f"{problem.param or 'The body'}: {problem.reason}." for problem in problems[:_MOST_PROBLEMS]
    )
    raise BadRequest(message, param=problems[0].param or None)


def _real_causes(error: ValidationError, body: object) -> Iterator[_Problem]:
    """One for each field of the body."""
    by_field: dict[Path, list[_Problem]] = {}
    for details in error.errors(include_url=False):
        problem = _problem(details, body)
        by_field.setdefault(problem.path[:1], []).append(problem)
    for problems in by_field.values():
        best = max(problems, key=lambda problem: problem.progress)
        if best.is_wrong_type:
            kinds = (p.reason.removeprefix(_SHOULD_BE) for p in problems if p.path == best.path)
            best = _Problem(best.path, _SHOULD_BE + " or ".join(dict.fromkeys(kinds)))
        yield best


def _problem(details: ErrorDetails, body: Any) -> _Problem:
    kind, value, location = details["type"], body, details["loc"]
    missing = location[-1:] if kind == "missing" else ()
    path: list[str | int] = []
    # A location also holds the names of union members, which mean nothing to a client.
    for part in location[: len(location) - len(missing)]:
        is_item = isinstance(value, list) and isinstance(part, int)
        if is_item or (
            isinstance(value, dict) and part in value and _may_hold(value[part], details)
        ):
            path.append(part)
            value = value[part]
    reason = details["msg"].removeprefix("Value error, ").replace(" after validation", "")
    if kind == "union_tag_invalid":
        path, value = [*path, "type"], details["ctx"]["tag"]
        reason = f"{_SHOULD_BE}one of {details['ctx']['expected_tags']}"
    elif kind == "union_tag_not_found":
        missing, reason = ("type",), "Field required"
    elif kind in ("model_type", "model_attributes_type", "dict_type"):
        reason = f"{_SHOULD_BE}an object"
    elif kind == "extra_forbidden":
        reason = "This field is not supported"
    if path[-1:] == ["type"] and isinstance(value, str) and value in _MEDIA:
        reason = "This server takes text only, and no images, audio or files"
    return _Problem((*path, *missing), reason, kind.endswith("_type"), bool(missing))


def _may_hold(value: object, details: ErrorDetails) -> bool:
    """Tells a field from a union's tag of the same name, as in {"type": "text", "text": ""}."""
    is_key = details["loc"][-1] == "[key]"
    return is_key or isinstance(value, dict | list) or value is details["input"]
