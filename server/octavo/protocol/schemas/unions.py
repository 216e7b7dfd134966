"""`oneOf` and `not`. A grammar cannot negate, so a case must be kept apart from its rivals."""

import collections
import functools
import math
from collections.abc import Iterator

from octavo.protocol.schemas.cases import KEYWORDS, TYPES, Case, Reader, Schema
from octavo.protocol.schemas.objects import properties_of

_DEPTH = 3  # of properties, in the search for one that tells two objects apart


class Separator:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._rivals: dict[int, list[list[Case]]] = {}
        self._of_property = functools.cache(lambda case, name: reader.cases(case.of_property(name)))

    def separate(self, case: Case) -> Iterator[tuple[Schema, str]]:
        """Narrows `case` to values that no rival has. Yields the keywords where it cannot."""
        for node, taken in case.branches:
            tag = node.get("discriminator")
            if isinstance(tag, dict) and isinstance(name := tag.get("propertyName"), str):
                case.parts.append({"required": [name]})  # even if it has a default
            branches = self._branches(node)
            rivals = (r for n, cases in enumerate(branches) if n != taken for r in cases)
            if not self._keep_from(case, list(rivals)):
                yield node, "oneOf"
        for node in [part for part in case.parts if "not" in part]:
            if not self._keep_from(case, self._reader.cases([node["not"]])):
                yield node, "not"

    def is_possible(self, case: Case) -> bool:
        """False if it plainly has no value, as when two tags of one object are combined."""
        if case.types != {"object"}:
            return bool(case.types)
        return all(self._of_property(case, name) for name in case.required)

    def _branches(self, node: Schema) -> list[list[Case]]:
        if id(node) not in self._rivals:
            branches = [self._reader.cases([option]) for option in node["oneOf"]]
            cases = [case for branch in branches for case in branch]
            counts = collections.Counter(key for case in cases for key in case.values or ())
            # A long list of titled constants need not be compared in pairs.
            is_plain = all(case.values for case in cases) and set(counts.values()) == {1}
            self._rivals[id(node)] = [] if is_plain else branches
        return self._rivals[id(node)]

    def _keep_from(self, case: Case, rivals: list[Case]) -> bool:
        if not rivals:
            return True
        properties = properties_of(case, self._reader)
        is_closed = properties.is_narrowed and not case.has("patternProperties")
        is_apart = [
            self._excludes(case, rival, _DEPTH)
            or self._narrow(case, rival, properties.names, is_closed)
            for rival in rivals
        ]
        return all(is_apart)

    def _narrow(self, case: Case, rival: Case, names: dict[str, None], is_closed: bool) -> bool:
        others = set(TYPES) - rival.types
        keywords = {keyword for part in rival.parts for keyword in KEYWORDS.intersection(part)}
        if rival.branches:
            keywords.add("oneOf")
        if case.values and rival.values and keywords <= {"type", "const", "enum"}:
            case.restrict(TYPES, {k: v for k, v in case.values.items() if k not in rival.values})
            return True
        missing = list(rival.required.keys() - case.required.keys())
        if keywords <= {"type", "required"} and not (missing and "object" in rival.types):
            if "number" in case.types & others and "integer" in rival.types:
                return False  # 1.0 is an integer too
            case.restrict(others)
            return True
        if "object" not in case.types & rival.types:
            return False
        if self._objects_differ(case, rival, _DEPTH) or (is_closed and set(missing) - set(names)):
            pass
        elif keywords <= {"type", "required"} and len(missing) == 1:
            case.forbidden += (missing[0],)
        elif tag := next((name for name in names if self._is_tag(case, rival, name)), None):
            case.parts.append({"required": [tag]})
        else:
            return False
        case.restrict(others | {"object"})
        return True

    def _excludes(self, case: Case, rival: Case, depth: int) -> bool:
        self._reader.spend(1 + min(len(case.values or ()), len(rival.values or ())) // 8)
        if not (shared := case.types & rival.types):
            return True
        if case.values and rival.values:
            return case.values.keys().isdisjoint(rival.values.keys())
        if shared <= {"integer", "number"}:
            return _is_below(case, rival) or _is_below(rival, case)
        return shared == {"object"} and depth > 0 and self._objects_differ(case, rival, depth)

    def _objects_differ(self, case: Case, rival: Case, depth: int) -> bool:
        names = case.required | rival.required
        return any(self._differ_in(case, rival, name, depth) for name in names)

    def _is_tag(self, case: Case, rival: Case, name: str) -> bool:
        both = self._of_property(case, name), self._of_property(rival, name)
        has_values = all(cases and all(each.values for each in cases) for cases in both)
        return has_values and self._differ_in(case, rival, name, 1)

    def _differ_in(self, case: Case, rival: Case, name: str, depth: int) -> bool:
        self._reader.spend(1)
        return all(
            self._excludes(ours, theirs, depth - 1)
            for ours in self._of_property(case, name)
            for theirs in self._of_property(rival, name)
        )


def _is_below(low: Case, high: Case) -> bool:
    def limit(case: Case, keyword: str) -> list[float]:
        return [bound for bound in case.each(keyword) if not isinstance(bound, bool)]

    most = min(limit(low, "maximum"), default=math.inf)
    under = min(limit(low, "exclusiveMaximum"), default=math.inf)
    least = max(limit(high, "minimum"), default=-math.inf)
    over = max(limit(high, "exclusiveMinimum"), default=-math.inf)
    return most < least or most <= over or under <= max(least, over)
