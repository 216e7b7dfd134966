"""Each case of a schema in the keywords that llguidance enforces."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from octavo.protocol.schemas import numbers, strings
from octavo.protocol.schemas.cases import (
    TYPES,
    Case,
    Reader,
    Schema,
    SchemaError,
    Subschema,
    Values,
)
from octavo.protocol.schemas.objects import properties_of
from octavo.protocol.schemas.strings import Unenforceable
from octavo.protocol.schemas.unions import Separator

# Keywords that no grammar of ours expresses, and the types that they bear on.
_BEYOND = {
    **dict.fromkeys(["then", "else", "$dynamicRef", "$recursiveRef"], TYPES),
    **dict.fromkeys(["contains", "unevaluatedItems"], ("array",)),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ("object",)),
    "unevaluatedProperties": ("object",),
}
_STRING_KEYWORDS = "pattern", "format", "minLength", "maxLength"

_LONGEST_TOKEN = 1024  # in characters. An item or a property takes a token at the least
# llguidance has a symbol for each item that it counts, and 65,000 in a grammar.
_COUNTED_ITEMS, _FEW_ITEMS = 10_000, 100
_MOST_ORDERINGS = 400  # of a set's members


class Rewriter:
    def __init__(self, reader: Reader, max_tokens: int) -> None:
        self.skipped: dict[str, None] = {}
        self._reader, self._max_tokens = reader, max_tokens
        self._separator = Separator(reader)
        self._names: dict[object, str] = {}
        self._defined: list[Case] = []
        self._long_arrays: list[Schema] = []

    def rewrite(self) -> Schema:
        if not (cases := self._cases([self._reader.root], [])):
            raise SchemaError("no value satisfies the schema.")
        result = _any_of([self._written(case) for _, case in cases])
        # Writing one definition adds those that it refers to.
        if definitions := {str(n): self._written(case) for n, case in enumerate(self._defined)}:
            result["$defs"] = definitions
        for array in self._long_arrays:
            share = max(_COUNTED_ITEMS // len(self._long_arrays), _FEW_ITEMS)
            array["maxItems"] = min(array["maxItems"], max(share, array.get("minItems", 0)))
        return result

    def _cases(self, schemas: list[Subschema], nearby: list[Any]) -> list[tuple[object, Case]]:
        """With a key for each, which is the same wherever that case comes up again."""
        found: list[tuple[object, Case]] = []
        for case in self._reader.cases(schemas):
            case.nearby = list({id(each): each for each in case.nearby + nearby}.values())
            branches = tuple((id(node), taken) for node, taken in case.branches)
            key = tuple(map(id, case.parts)), frozenset(map(id, case.nearby)), branches, case.types
            for node, keyword in self._separator.separate(case):
                self._skip(keyword, node)
            if self._separator.is_possible(case):
                found.append((key, case))
        return found

    def _schema(self, schemas: list[Subschema], nearby: list[Any]) -> Subschema:
        options = []
        for key, case in self._cases(schemas, nearby):
            if case.is_referenced and key not in self._names:
                self._names[key] = f"#/$defs/{len(self._defined)}"
                self._defined.append(case)
            options.append(
                {"$ref": self._names[key]} if case.is_referenced else self._written(case)
            )
        return bool(options) and (_any_of(options) or True)

    def _written(self, case: Case) -> Schema:
        result: Schema = {}
        if case.types == set(TYPES) and not (case.parts or case.forbidden):
            return result
        if case.types != set(TYPES):
            hidden = {"integer"} if "number" in case.types else set()
            names = [name for name in TYPES if name in case.types - hidden]
            result["type"] = names[0] if len(names) == 1 else names
        if case.values:
            self._spend_on(case.values.values())
            if all(map(numbers.is_writable, case.values.values())):
                result["enum"] = list(case.values.values())
            else:
                self._skip_in(case, "enum", "const")
        for part in case.parts:
            for keyword in _BEYOND.keys() & part.keys():
                says_nothing = part[keyword] in (True, {}) and keyword != "contains"
                if not says_nothing and case.types.intersection(_BEYOND[keyword]):
                    self._skip(keyword, part)
        all_of: list[Schema] = []
        if "string" in case.types:
            all_of += self._string(case)
        if case.types & {"integer", "number"}:
            all_of += self._number(case)
        if "array" in case.types:
            result |= self._array(case)
            if result.get("maxItems", 0) > _FEW_ITEMS:
                self._long_arrays.append(result)
        if "object" in case.types:
            result |= self._object(case)
        for more in all_of:
            if more.keys() & result.keys():
                result.setdefault("allOf", []).append({"type": result.get("type", TYPES)} | more)
            else:
                result |= more
        return result

    def _spend_on(self, values: Iterable[Any]) -> None:
        """By their length, since each case that has a long string writes it out again."""
        self._reader.spend(sum(1 + (isinstance(v, str) and len(v) // 4) for v in values))

    def _skip(self, keyword: str, node: Schema) -> None:
        self.skipped[f"`{keyword}` at {self._reader.place(node)}"] = None

    def _skip_in(self, case: Case, *keywords: str) -> None:
        for part, keyword in itertools.product(case.parts, keywords):
            if keyword in part:
                self._skip(keyword, part)

    def _counts(self, case: Case, unit: str, per_token: int = 1) -> dict[str, int]:
        """The lower and upper bound, of those that say anything."""
        least, most = f"min{unit}", f"max{unit}"
        counts = {least: int(max(case.each(least)))} if any(case.each(least)) else {}
        if (bound := min(case.each(most), default=math.inf)) < self._max_tokens * per_token:
            counts[most] = int(bound)
        return counts

    def _patterns(self, pattern: str) -> list[str]:
        self._reader.spend(len(pattern))
        return strings.compilable(pattern)

    def _string(self, case: Case) -> list[Schema]:
        """Schemas that must all hold."""
        found: list[Schema] = []
        for part in case.parts:
            try:
                patterns = self._patterns(part["pattern"]) if "pattern" in part else []
                found += [{"pattern": pattern} for pattern in patterns]
            except Unenforceable:
                self._skip("pattern", part)
            name = part.get("format", "unknown")
            if name in strings.FORMAT_PATTERNS:
                patterns = strings.format_patterns(name, beside=part.get("pattern", ""))
                found += [{"pattern": pattern} for pattern in patterns]
            elif name in strings.BUILT_IN_FORMATS:
                found.append({"format": strings.BUILT_IN_FORMATS[name]})
            elif name not in strings.FREE_FORMATS and not case.has("pattern"):
                self._skip("format", part)  # with a pattern, as from zod, it is only its name
        lengths = self._counts(case, "Length", _LONGEST_TOKEN)
        for name in strings.LONGEST.keys() & case.each("format"):
            lengths["maxLength"] = min(strings.LONGEST[name], lengths.get("maxLength", 1 << 32))
        return [*found, lengths] if lengths else found

    def _number(self, case: Case) -> list[Schema]:
        found: list[Schema] = []
        is_integer = "number" not in case.types
        for part, (inclusive, exclusive, fit, inward) in itertools.product(case.parts, _BOUNDS):
            # In draft 4, the exclusive keyword is a flag on the inclusive one.
            is_flagged = part.get(exclusive) is True
            for keyword in inclusive, exclusive:
                if isinstance(bound := part.get(keyword, False), bool):
                    continue
                written = exclusive if is_flagged else keyword
                if is_integer and written == exclusive:
                    written, bound = inclusive, inward(bound)
                try:
                    found.append({written: fit(bound, is_integer)})
                except Unenforceable:
                    self._skip(keyword, part)
        for part in case.parts:
            if "multipleOf" in part and numbers.is_divisor(part["multipleOf"]):
                found.append({"multipleOf": part["multipleOf"]})
            elif "multipleOf" in part:
                self._skip("multipleOf", part)
        return found

    def _array(self, case: Case) -> Schema:
        shapes = [_array_shape(part) for part in case.parts]
        nearby = list(self._reader.related(case.nearby))
        nearby_shapes = [_array_shape(node) for node in nearby]
        contained = [node["contains"] for node in case.parts + nearby if "contains" in node]

        def at(index: int, shapes: list[tuple[list[Subschema], Subschema]]) -> list[Subschema]:
            return [prefix[index] if index < len(prefix) else rest for prefix, rest in shapes]

        length = max((len(prefix) for prefix, _ in shapes), default=0)
        *prefix, rest = (
            self._schema(at(index, shapes), at(index, nearby_shapes) + contained)
            for index in range(length + 1)
        )
        result: Schema = {"prefixItems": prefix} if prefix else {}
        result |= ({} if rest is True else {"items": rest}) | self._counts(case, "Items")
        if any(case.each("uniqueItems")) and result.get("maxItems", 2) > 1:
            is_plain = case.types == {"array"} and not prefix
            if is_plain and (sets := self._sets(at(0, shapes), result)):
                return result | {"enum": sets}
            self._skip_in(case, "uniqueItems")
        return result

    def _sets(self, items: list[Subschema], counts: Schema) -> list[list[Any]]:
        """Every array of distinct items, if there are few. A grammar remembers nothing else."""
        members: Values = {}
        for case in self._reader.cases(items):
            case.restrict(case.types, _FLAGS if case.types <= {"null", "boolean"} else None)
            if not case.values or not all(map(numbers.is_writable, case.values.values())):
                return []
            members |= case.values
        most = min(len(members), counts.get("maxItems", len(members)))
        sizes = range(counts.get("minItems", 0), most + 1)
        orderings = (
            each for size in sizes for each in itertools.permutations(members.values(), size)
        )
        sets = list(map(list, itertools.islice(orderings, _MOST_ORDERINGS + 1)))
        self._spend_on(itertools.chain(*sets))
        return sets if len(sets) <= _MOST_ORDERINGS else []

    def _object(self, case: Case) -> Schema:
        known = properties_of(case, self._reader)
        names, others = (
            known.names | dict.fromkeys(case.forbidden),
            case.each("additionalProperties"),
        )
        nearby_others = [node.get("additionalProperties", True) for node in known.nearby]
        result: Schema = {}
        try:
            patterns = self._pattern_properties(case)
            rest = not known.is_narrowed and self._schema(others, nearby_others)
        except Unenforceable:
            self._skip_in(case, "patternProperties")
            patterns, rest = {}, True
        allowed = None
        try:
            allowed, name_pattern = self._property_names(case, is_plain=not (names or patterns))
            if allowed is not None:
                names, rest = names | allowed, False
            elif name_pattern:
                patterns, rest = {name_pattern: rest}, False
        except Unenforceable:
            self._skip_in(case, "propertyNames")
        for part in case.parts:
            if "patternProperties" in part and "additionalProperties" in part:
                # Which of the two applies to a name from elsewhere, only llguidance can tell.
                for name in names.keys() - part.get("properties", {}).keys():
                    del names[name]
                    if any(name in listed for listed in case.each("properties")):
                        names[name] = None
                        self._skip("additionalProperties", part)

        def value(name: str) -> Subschema:
            self._reader.spend(len(known.nearby))
            nearby = [node.get("properties", {}).get(name, True) for node in known.nearby]
            is_allowed = allowed is None or name in allowed
            return is_allowed and self._schema(case.of_property(name), nearby)

        self._spend_on([*names, *case.required])
        result = {
            "properties": {name: value(name) for name in names},
            "required": list(case.required),
            "patternProperties": patterns,
        }
        result = {keyword: given for keyword, given in result.items() if given}
        if rest is not True:
            result["additionalProperties"] = rest
        return result | self._property_counts(case, result)

    def _pattern_properties(self, case: Case) -> dict[str, Subschema]:
        found = {}
        for pattern in dict.fromkeys(itertools.chain(*case.each("patternProperties"))):
            if len(compilable := self._patterns(pattern)) > 1:
                raise Unenforceable
            schemas = [
                part.get("patternProperties", {}).get(
                    pattern, part.get("additionalProperties", True)
                )
                for part in case.parts
            ]
            found[compilable[0]] = self._schema(schemas, [])
        return found

    def _property_names(self, case: Case, is_plain: bool) -> tuple[dict[str, None] | None, str]:
        """The names that `propertyNames` lists, or else their pattern, if it has either."""
        keys = self._reader.cases([_STRING, *case.each("propertyNames")])
        if any(key.branches or key.has("not", *_BEYOND) for key in keys):
            raise Unenforceable
        if any(not key.values and not key.has(*_STRING_KEYWORDS) for key in keys):
            return None, ""
        if not any(key.has(*_STRING_KEYWORDS) for key in keys) and not case.has(
            "patternProperties"
        ):
            return {name: None for key in keys for name in (key.values or {}).values()}, ""
        if len(keys) != 1 or keys[0].values or not is_plain:
            raise Unenforceable
        (key,) = keys
        if key.has("pattern"):  # beside it, as from zod, a format is only its name
            key.parts = [part | {"format": "unknown"} for part in key.parts]
        match self._string(key):
            case []:
                return None, ""
            case [{"pattern": pattern}]:
                return None, pattern
            case [lengths] if "format" not in lengths:
                least, most = lengths.get("minLength", 0), lengths.get("maxLength", "")
                return None, rf"^[\s\S]{{{least},{most}}}$"
        raise Unenforceable

    def _property_counts(self, case: Case, written: Schema) -> dict[str, int]:
        counts, required = self._counts(case, "Properties"), len(names := case.required)
        optional = sum(
            schema is not False and name not in names
            for name, schema in written.get("properties", {}).items()
        )
        is_closed = (
            written.get("additionalProperties") is False and "patternProperties" not in written
        )
        if counts.get("minProperties", 0) <= required:
            counts.pop("minProperties", None)
        if is_closed and counts.get("maxProperties", 0) >= required + optional:
            counts.pop("maxProperties", None)
        # Among optional properties, llguidance can count only to one.
        if optional and counts and not (is_closed and set(counts.values()) == {required + 1}):
            self._skip_in(case, *counts)
            return {}
        return counts


_STRING: Schema = {"type": "string"}
_FLAGS = {(False, None): None, (True, True): True, (True, False): False}
_BOUNDS: list[tuple[str, str, Callable[[float, bool], float], Callable[[float], int]]] = [
    ("minimum", "exclusiveMinimum", numbers.lower_bound, lambda bound: math.floor(bound) + 1),
    ("maximum", "exclusiveMaximum", numbers.upper_bound, lambda bound: math.ceil(bound) - 1),
]


def _any_of(options: list[Schema]) -> Schema:
    return options[0] if len(options) == 1 else {"anyOf": options}


def _array_shape(node: Schema) -> tuple[list[Subschema], Subschema]:
    """The schemas of the first items, and of the rest."""
    if isinstance(items := node.get("items", True), list):  # before draft 2020-12
        return items, node.get("additionalItems", True)
    return node.get("prefixItems", []), items
