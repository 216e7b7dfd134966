"""A JSON body to its request model, or to one message that names each field at fault."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from octavo.diagnostics.errors import BadRequest
from octavo.gateway.api import foreign_fields

log = logging.getLogger(__name__)

_MOST_UNKNOWN = 128
_MOST_LOGGED = 1024
_logged: set[str] = set()
_SHOULD_BE = "Input should be "
_MEDIA = {"image", "image_url", "input_image", "input_audio", "audio_url", "video_url"}
_MEDIA |= {"file", "input_file", "document"}

Path = tuple[str | int, ...]
_Unknown = tuple[Path, type[BaseModel], dict[str, Any]]  # with the object that holds the field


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


def validate[Model: BaseModel](models: Sequence[type[Model]], body: object) -> Model:
    """As the one of `models` that has most of the body's fields."""
    if not isinstance(body, dict):
        raise BadRequest("The body must be a JSON object.")
    given = {name for name, value in body.items() if value is not None}
    model = max(models, key=lambda model: len(given & _field_names(model).keys()))
    try:
        request, problems = model.model_validate(body), []
    except ValidationError as error:
        request, problems = None, list(_real_causes(error, body))
    problems[:0] = _refused_fields(_unknown_fields(model, request, body))
    if request is not None and not problems:
        return request
    sentences = [f"{problem.param or 'The body'}: {problem.reason}" for problem in problems]
    message = " ".join(text if text[-1] in ".?" else f"{text}." for text in sentences)
    raise BadRequest(message, param=problems[0].param or None, cause=problems[0].reason)


@functools.cache
def _field_names(model: type[BaseModel]) -> dict[str, str]:
    """From each name in JSON to its attribute."""
    return {field.alias or name: name for name, field in model.model_fields.items()}


def _unknown_fields(
    model: type[BaseModel], parsed: BaseModel | None, given: dict[str, Any], path: Path = ()
) -> Iterator[_Unknown]:
    names = _field_names(model)
    for name, value in given.items():
        if name not in names:
            if value is not None:
                yield (*path, name), model, given
            continue
        inner = getattr(parsed, names[name], None)
        if isinstance(inner, BaseModel) and isinstance(value, dict):
            yield from _unknown_fields(type(inner), inner, value, (*path, name))
        elif isinstance(inner, list) and isinstance(value, list):
            for index, (item, raw) in enumerate(zip(inner, value, strict=False)):
                if not (isinstance(item, BaseModel) and isinstance(raw, dict)):
                    break
                yield from _unknown_fields(type(item), item, raw, (*path, name, index))


def _refused_fields(unknown: Iterator[_Unknown]) -> list[_Problem]:
    """Each name is judged once for each kind of object. The harmless ones are logged."""
    problems, judged = [], set()
    for path, model, given in unknown:
        name, known = str(path[-1]), _field_names(model)
        if (model, name) in judged:
            continue
        judged.add((model, name))
        if len(judged) > _MOST_UNKNOWN:
            return [_Problem((), f"There are over {_MOST_UNKNOWN} unknown fields")]
        if getattr(model, "is_loose", False):
            reason = foreign_fields.misspelling(name, known.keys() - given.keys())
        else:
            reason = foreign_fields.objection(name, given, known)
        if reason:
            problems.append(_Problem(path, reason))
        else:
            _log_once(".".join(part[:64] for part in path if isinstance(part, str)))
    return problems


def _log_once(field: str) -> None:
    if field not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(field)
        log.info("Ignoring a field that clients send", extra={"fields": {"field": field}})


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
    if missing and isinstance(value, dict) and value.get(missing[0]) is not None:
        path.pop()  # a union's tag after all, as in {"type": "function", "function": {...}}
    reason = details["msg"].removeprefix("Value error, ").replace(" after validation", "")
    if kind == "union_tag_invalid":
        path, value = [*path, "type"], details["ctx"]["tag"]
        reason = f"{_SHOULD_BE}one of {details['ctx']['expected_tags']}"
    elif kind == "union_tag_not_found":
        missing, reason = ("type",), "Field required"
    elif kind in ("model_type", "model_attributes_type", "dict_type"):
        reason = f"{_SHOULD_BE}an object"
    if path[-1:] == ["type"] and isinstance(value, str) and value in _MEDIA:
        reason = "This server takes text only, and no images, audio or files"
    return _Problem((*path, *missing), reason, kind.endswith("_type"), bool(missing))


def _may_hold(value: object, details: ErrorDetails) -> bool:
    """Tells a field from a union's tag of the same name, as in {"type": "text", "text": ""}."""
    is_key = details["loc"][-1] == "[key]"
    return is_key or isinstance(value, dict | list) or value is details["input"]
