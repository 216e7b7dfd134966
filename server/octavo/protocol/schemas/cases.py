"""A schema as alternatives, in each of which `$ref`, `allOf` and the unions have been resolved."""

import dataclasses
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict, get_args
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import msgspec

Schema = dict[str, Any]
Subschema = Schema | bool
Values = dict[tuple[bool, Any], Any]  # scalars, keyed so that true is not 1

_TypeName = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
# Among a case's types, "number" stands for the numbers that are not integers.
TYPES: tuple[str, ...] = get_args(_TypeName)
_TYPE_OF = dict(zip((type(None), bool, int, float, str, list, dict), TYPES, strict=True))

_Count = Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]
_SHAPES = {
    **dict.fromkeys(["minItems", "minLength", "minProperties"], _Count),
    **dict.fromkeys(["maxItems", "maxLength", "maxProperties"], _Count),
    **dict.fromkeys(["minimum", "maximum"], float),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], float | bool),
    **dict.fromkeys(["$ref", "format", "pattern"], str),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], list[Subschema]),
    **dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], dict[str, Subschema]),
    **dict.fromkeys(["additionalItems", "additionalProperties", "propertyNames"], Subschema),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties", "contains"], Subschema),
    **dict.fromkeys(["not", "if", "then", "else"], Subschema),
    **dict.fromkeys(["const", "$dynamicRef", "$recursiveRef"], Any),
    "dependencies": dict[str, Subschema | list[str]],
    "dependentRequired": dict[str, list[str]],
    "enum": list[Any],
    "items": Subschema | list[Subschema],
    "multipleOf": Annotated[float, msgspec.Meta(gt=0)],
    "required": list[str],
    "type": _TypeName | list[_TypeName],
    "uniqueItems": bool,
}
_Keywords = TypedDict("_Keywords", _SHAPES, total=False)  # type: ignore[misc]
_MOST_CPU_S = 1  # for schemas that make each step long
_INDEX = re.compile("[0-9]{1,9}")
_COMBINING = "$ref", "allOf", "anyOf", "oneOf"
KEYWORDS = frozenset(_SHAPES.keys() - _COMBINING)  # those that say something by themselves


class SchemaError(Exception):
    pass


@dataclass
class Budget:
    """For the schemas of one request, since unions that are combined multiply."""

    steps: int = 400_000
    _started: float = field(default_factory=time.monotonic)
    _cpu_started: float = field(default_factory=time.thread_time)

    def spend(self, steps: int) -> None:
        self.steps -= steps
        is_late = time.monotonic() - self._started > _MOST_CPU_S  # the cheaper clock first
        if self.steps < 0 or (is_late and time.thread_time() - self._cpu_started > _MOST_CPU_S):
            raise SchemaError("the schema is too large, or combines too many alternatives.")


@dataclass(eq=False)
class Case:
    """One way to satisfy a schema: by satisfying the `KEYWORDS` of all these parts."""

    parts: list[Schema] = field(default_factory=list)
    types: frozenset[str] = frozenset(TYPES)
    values: Values | None = None
    branches: list[tuple[Schema, int]] = field(default_factory=list)  # those taken of each `oneOf`
    nearby: list[Subschema] = field(default_factory=list)  # may apply too, so their names count
    forbidden: tuple[str, ...] = ()  # properties that would make it a rival's too
    is_referenced: bool = False

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def has(self, *keywords: str) -> bool:
        return any(keyword in part for part in self.parts for keyword in keywords)

    @property
    def required(self) -> dict[str, None]:
        return {name: None for names in self.each("required") for name in names}

    def of_property(self, name: str) -> list[Subschema]:
        """Apart from `patternProperties`: matching a user's pattern here could take for ever."""
        if name in self.forbidden:
            return [False]
        return [
            part["properties"][name]
            if name in part.get("properties", ())
            else "patternProperties" in part or part.get("additionalProperties", True)
            for part in self.parts
        ]

    def restrict(self, types: Iterable[str], values: Values | None = None) -> None:
        self.types = self.types.intersection(types)
        if self.values is not None and values is not None:
            values = {key: value for key, value in self.values.items() if key in values}
        if (values := self.values if values is None else values) is not None:
            self.values = {k: value for k, value in values.items() if _type_of(value) in self.types}
            self.types = frozenset(map(_type_of, self.values.values()))


@dataclass(frozen=True)
class _Part:
    node: Schema


@dataclass(frozen=True)
class _Union:
    options: list[Any]
    one_of: Schema | None = None
    nearby: list[Subschema] = field(default_factory=list)


@dataclass(frozen=True)
class _Scalars:
    values: Values


class Reader:
    """One schema, with the place of each of its nodes. All work on it is counted, and bounded."""

    def __init__(self, root: Subschema, budget: Budget) -> None:
        self.root, self.spend = root, budget.spend
        self._places: dict[int, tuple[str, str]] = {}  # a node's JSON pointer and base URI
        self._named: dict[str, Any] = {"": root}
        self._steps: dict[int, tuple[Schema, list[Any]]] = {}
        self._index()

    def place(self, node: Schema) -> str:
        return repr("#" + self._places.get(id(node), ("", ""))[0][-200:])

    def cases(self, schemas: list[Subschema]) -> list[Case]:
        """The ways to satisfy all of `schemas`. It loops, as a chain of `$ref`s may be long."""
        found = []
        unfinished: list[tuple[Case, set[int], list[Any]]] = [(Case(), set(), schemas[::-1])]
        while unfinished:
            case, seen, steps = unfinished.pop()
            while steps and case.types:
                self.spend(1)
                match steps.pop():
                    case False:
                        case.restrict(())
                    case dict(node) if id(node) not in seen:
                        seen.add(id(node))
                        case.is_referenced |= "$ref" in node
                        steps += reversed(self._steps_of(node))
                    case _Part(node):
                        self.spend(len(case.values or ()) // 8)
                        case.parts.append(node)
                        case.restrict(_types_named(node.get("type", TYPES)))
                    case _Scalars(values):
                        self.spend(len(values) // 8)
                        case.restrict(TYPES, values)
                    case _Union() as union:
                        self.spend(len(union.options) * (1 + (len(seen) + len(steps)) // 8))
                        branches = [(b, set(seen), [*steps, s]) for b, s in _branches(case, union)]
                        unfinished += reversed(branches)
                        case.restrict(())
            if case.types:
                found.append(case)
        return found

    def related(self, schemas: list[Subschema]) -> Iterator[Schema]:
        """Every node that applies, under some condition, to a value of these schemas."""
        seen, pending = set(), schemas[::-1]
        while pending:
            self.spend(1)
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                self._steps_of(node)  # which checks it
                yield node
                pending += [self._target(node)] if "$ref" in node else []
                pending += [each for name in _COMBINING[1:] for each in node.get(name, ())]
                pending += conditions_of(node)

    def _index(self) -> None:
        pending: list[tuple[Any, str, str]] = [(self.root, "", "")]
        while pending:
            node, pointer, base = pending.pop()
            if isinstance(node, dict):
                if isinstance(node.get("$id"), str):
                    self._named[uri := _joined(base, node["$id"]).rstrip("#")] = node
                    base = urldefrag(uri).url
                if isinstance(node.get("$anchor"), str):
                    self._named[f"{base}#{node['$anchor']}"] = node
                self._places[id(node)] = pointer, base
            if isinstance(node, dict | list):
                self.spend(1)
                for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                    if isinstance(child, dict | list):
                        pending.append((child, f"{pointer}/{key}"[-200:], base))

    def _target(self, node: Schema) -> Subschema:
        address, _, fragment = node["$ref"].partition("#")
        address = _joined(self._places[id(node)][1], address)
        is_pointer = fragment[:1] in ("", "/")
        target = self._named.get(address if is_pointer else f"{address}#{fragment}")
        for name in unquote(fragment).split("/")[1:]:
            if isinstance(target, list) and _INDEX.fullmatch(name) and int(name) < len(target):
                target = target[int(name)]
            else:
                name = name.replace("~1", "/").replace("~0", "~")
                target = target.get(name) if isinstance(target, dict) else None
        if not isinstance(target, dict | bool):
            reference = node["$ref"][:200]
            raise SchemaError(f"$ref {reference!r} at {self.place(node)} is not in the schema.")
        return target

    def _steps_of(self, node: Schema) -> list[Any]:
        """What reading a node involves, in the order that its properties are to be written."""
        if id(node) in self._steps:
            return self._steps[id(node)][1]
        try:
            msgspec.convert(node, _Keywords)
        except msgspec.ValidationError as error:
            raise SchemaError(f"{self.place(node)} is not a valid schema: {error}.") from None
        own = (
            "properties" if "properties" in node else next(filter(KEYWORDS.__contains__, node), "")
        )
        steps: list[Any] = []
        for keyword, value in node.items():
            if keyword == own:
                steps.append(_Part(node))
            if keyword == "$ref":
                steps.append(self._target(node))
            elif keyword == "allOf":
                steps += value
            elif keyword == "anyOf":
                steps.append(_Union(value, nearby=_additions(value)))
            elif keyword == "oneOf":
                steps.append(_Union(value, one_of=node))
            elif keyword in ("const", "enum"):
                steps.append(_one_of_values([value] if keyword == "const" else value))
        self._steps[id(node)] = node, steps  # with the node, so that its id stays its own
        return steps


def conditions_of(node: Schema) -> list[Subschema]:
    found = [node[keyword] for keyword in ("if", "then", "else", "not") if keyword in node]
    for keyword in "dependencies", "dependentRequired", "dependentSchemas":
        for name, then in node.get(keyword, {}).items():
            found += (
                [{"required": [name, *then]}]
                if isinstance(then, list)
                else [{"required": [name]}, then]
            )
    return found


def _additions(options: list[Subschema]) -> list[Subschema]:
    """Branches with no type of their own add to one object, which may satisfy several."""
    found = [x for x in options if isinstance(x, dict) and "type" not in x and "$ref" not in x]
    return [{"anyOf": found}] if any("properties" in x or "required" in x for x in found) else []


def _branches(case: Case, union: _Union) -> Iterator[tuple[Case, Any]]:
    for index, option in enumerate(union.options):
        taken = [(union.one_of, index)] if union.one_of else []
        branches, nearby = case.branches + taken, case.nearby + union.nearby
        yield (
            dataclasses.replace(case, parts=[*case.parts], branches=branches, nearby=nearby),
            option,
        )


def _one_of_values(values: list[Any]) -> _Union | _Scalars:
    scalars = {(isinstance(v, bool), v): v for v in values if not isinstance(v, dict | list)}
    containers = [_exactly(value) for value in values if isinstance(value, dict | list)]
    return _Union([_Scalars(scalars), *containers]) if containers else _Scalars(scalars)


def _exactly(value: Schema | list[Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": item} for name, item in value.items()}
    closed = {"required": [*value], "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def _type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF[type(value)]


def _types_named(names: str | Iterable[str]) -> set[str]:
    types = {names} if isinstance(names, str) else set(names)
    return types | {"integer"} if "number" in types else types


def _joined(base: str, reference: str) -> str:
    try:
        return urljoin(base, urlsplit(reference).geturl())
    except ValueError:
        raise SchemaError(f"{reference[:200]!r} is not a valid URI.") from None
