"""Which properties an object may have: the one way in which a schema is narrowed."""

from dataclasses import dataclass

from octavo.protocol.schemas.cases import Case, Reader, Schema, conditions_of


@dataclass(frozen=True)
class Properties:
    names: dict[str, None]  # in the order that they are written
    is_narrowed: bool  # to these names, and those that match `patternProperties`
    nearby: list[Schema]


def properties_of(case: Case, reader: Reader) -> Properties:
    """An object that lists properties and says nothing of others gets only those that are named."""
    conditions = [condition for part in case.parts for condition in conditions_of(part)]
    nearby = list(reader.related(case.nearby + conditions))
    names = {name: None for listed in case.each("properties") for name in listed} | case.required
    mentioned = {
        name: None
        for node in nearby
        for name in [*node.get("properties", ()), *node.get("required", ())]
    }
    reader.spend(len(names) + len(mentioned))
    is_narrowed = (
        case.has("properties", "patternProperties")
        and not case.has("additionalProperties", "propertyNames")
        and all(others is False for others in case.each("unevaluatedProperties"))
        and not any("patternProperties" in node for node in nearby)
        and (
            case.has("patternProperties")
            or max(case.each("minProperties"), default=0) <= len(names | mentioned)
        )
    )
    return Properties(names | mentioned if is_narrowed else names, is_narrowed, nearby)
