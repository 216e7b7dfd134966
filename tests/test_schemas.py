"""Random replies under each enforced schema are valid, by other libraries, under the user's own."""

import datetime
import decimal
import enum
import functools
import ipaddress
import json
import random
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema_rs
import llguidance
import numpy as np
import pydantic
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from octavo.diagnostics.errors import BadRequest
from octavo.protocol.constraints import grammar_source
from octavo.protocol.messages import Constraint
from octavo.protocol.schemas import enforceable

ZOD = json.loads((Path(__file__).parent / "support/zod_schemas.json").read_text())
BYTES = llguidance.LLTokenizer("byte")
# Replies end soon, and have much of what gives JSON its structure.
WEIGHTS = np.ones(BYTES.vocab_size)
WEIGHTS[128:] = 0.05
WEIGHTS[[*b'",]}', BYTES.eos_token]] = 15
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def compiled(schema, strict=True, max_tokens=4000):
    enforced = enforceable(schema, strict=strict, max_tokens=max_tokens, param="schema")
    source = grammar_source(Constraint("json_schema", json.dumps(enforced)))
    return llguidance.LLMatcher(BYTES, source, log_level=0)


def admits(matcher, value):
    matcher = matcher.deep_copy()
    text = json.dumps(value, ensure_ascii=False)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def replies(matcher, count):
    chance = random.Random(0)
    for _ in range(count):
        walker, reply = matcher.deep_copy(), bytearray()
        while len(reply) < 2000:
            weights = np.frombuffer(walker.compute_logit_bias(), np.uint8) * WEIGHTS
            assert not walker.is_error(), walker.get_error()
            totals = weights.cumsum()
            token = int(totals.searchsorted(chance.random() * totals[-1]))
            if token == BYTES.eos_token:
                yield reply.decode()
                break
            walker.consume_token(token)
            reply.append(token)


def parsed(reply):
    """An exponent that no float holds becomes the largest that does."""
    return json.loads(reply, parse_float=lambda text: max(-1e308, min(float(text), 1e308)))


def check(schema, allowed=(), shut_out=(), strict=True):
    matcher = compiled(schema, strict)
    assert not matcher.is_error(), matcher.get_error()
    assert [value for value in allowed if not admits(matcher, value)] == []
    assert [value for value in shut_out if admits(matcher, value)] == []
    sampled = list(replies(matcher, 25))
    assert sampled
    if strict:
        validator = jsonschema_rs.validator_for(schema, validate_formats=True)
        assert [reply for reply in sampled if not validator.is_valid(parsed(reply))] == []
    return sampled


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    friends: list["Pet"] = Field([], max_length=2)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Keywords(BaseModel):
    """Its fields are named like keywords."""

    properties: dict[str, bool]
    maxItems: int
    pattern: Literal["(?="] = Field(description="Any", examples=[{"$ref": "nowhere"}])


AN_ID = "3f2b8c1e-9d4a-4f6b-8a2e-1c5d7e9f0a3b"
PYDANTIC = [
    (Pet, {"kind": "cat"}, {"kind": "puppy", "friends": [{"kind": "cat", "lives": 1}]}),
    (Pet | None, None, {"kind": "dog"}),
    (Cat | Dog, {"lives": 1}, {"friends": []}),
    (Keywords, {"properties": {"a": True}, "maxItems": 1, "pattern": "(?="}),
    (dict[Colour, int], {"red": 1, "blue": 2}, {}),
    (dict[Literal["a", "b"], Cat], {"b": {"lives": 1}}),
    (dict[uuid.UUID, bool], {AN_ID: True}),
    (dict[datetime.date, bool], {"2000-02-29": True}),
    (dict[Annotated[str, Field(pattern="^x_")], int], {"x_a": 1}),
    (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}),
    (dict[str, Any], {"a": [1, {"b": None}]}),
    (pydantic.UUID4, AN_ID),
    (Path, "/tmp/a b"),
    (bytes, "abc"),
    (pydantic.SecretStr, "abc"),
    (pydantic.Base64Bytes, "aGk="),
    (set[Colour], ["blue", "red"], []),
    (frozenset[bool], [True, False]),
    (Annotated[set[int], Field(max_length=1)], [7]),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 2**63 - 1, -(2**63) + 1024),
    (Annotated[int, Field(gt=2**62 + 1, lt=2**64)], 2**63 - 1),
    (Annotated[float, Field(gt=1e-300, le=1e300)], 0.5, 10**18),
    (Annotated[int, Field(multiple_of=3600)], 7200),
    (Annotated[str, Field(pattern=r"^\p{Lu}[a-z]{2,4}$")], "Éric"),
    (tuple[int, str], [1, "a"]),
    (datetime.date, "2024-02-29", "0001-01-01"),
    (datetime.time, "23:59:59Z"),
    (datetime.datetime, "2024-12-31T23:59:59.5+01:00"),
    (ipaddress.IPv4Interface, "10.0.0.1/8"),
    (ipaddress.IPv6Interface, "2001:db8::1/64", "::/0"),
    (pydantic.IPvAnyAddress, "10.0.0.1", "::1", "1:2:3:4:5:6:7:8"),
]
# pydantic asks more of these than their schemas say.
PYDANTIC_IN_PART = [
    (decimal.Decimal, "1.50", 1.5),
    (datetime.timedelta, "P1DT2H"),
    (pydantic.HttpUrl, "https://example.org/"),
    (pydantic.JsonValue, [{"a": 1}]),
]


@pytest.mark.parametrize("case", PYDANTIC + PYDANTIC_IN_PART, ids=lambda case: str(case[0])[:40])
def test_pydantics_schemas(case):
    adapter, examples = pydantic.TypeAdapter(case[0]), case[1:]
    sampled = check(adapter.json_schema(), examples)
    for reply in sampled if case in PYDANTIC else ():
        adapter.validate_json(reply)


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas(name):
    check(ZOD[name]["schema"], ZOD[name]["examples"])


@pytest.mark.parametrize(
    ("pattern", "allowed", "shut_out"),
    [
        # The first three are decimals as pydantic 2.12 has them.
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", ["-1.5", ".5"], ["", "-."]),
        (
            r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            ["123.450"],
            ["1.234"],
        ),
        (
            r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)",
            ["1.23", "12.30"],
            ["12.34"],
        ),
        (r"^(?=.*\d)(?=.*[a-z]).{4,8}$", ["ab1c"], ["abcd", "1234", "a1"]),
        (r"^[a&&[~]\<\/{[^]$", ["&</{\n", "[</{x"], ["b</{x"]),
        (r"^a{1,99999999999}.$", ["aab"], ["a\r"]),
        (r"(?i)^[[:digit:]]a$", ["1A"], ["aa"]),
        (r"(^a|b)c|d$", ["ac!", "!bc", "!d"], ["!ac", "d!"]),
    ],
)
def test_patterns_mean_what_they_do_in_javascript(pattern, allowed, shut_out):
    matcher = compiled(STRING | {"pattern": pattern})
    assert [text for text in allowed + shut_out if admits(matcher, text)] == allowed


def listing(*names, **more):
    return {"properties": dict.fromkeys(names, INTEGER)} | more


def nested(schema):
    return {"properties": {"inner": schema}}


AB = {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (listing("a", "b"), AB),
        (listing("a", required=["b"]), AB),
        ({"allOf": [listing("a"), listing("b")]}, AB),
        ({"$ref": "#/$defs/a", "$defs": {"a": listing("a")}} | listing("b"), AB),
        (listing("a", anyOf=[listing("b"), listing("c")]), AB | {"c": 3}),
        (listing("a", oneOf=[listing("b", required=["b"]), listing("c", required=["c"])]), AB),
        (listing("a", patternProperties={"^b": INTEGER}), AB),
        (listing("a", dependentRequired={"a": ["b"]}), AB),
        (listing("a", **{"if": listing("a"), "then": listing("b")}), AB),
        (listing("a", dependentSchemas={"a": {"allOf": [listing("b")]}}), AB),
        (listing("a", enum=[AB]), AB),
    ],
)
def test_narrowing_shuts_out_only_what_is_named_nowhere(schema, allowed):
    check(schema, [allowed], [allowed | {"z": 0}], strict=False)
    whole = {"$id": "urn:inner"} | schema
    check(
        {"items": nested(whole)}, [[{"inner": allowed}]], [[{"inner": allowed | {"z": 0}}]], False
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [nested(listing("a")), nested(listing("b"))]},
        nested(listing("a")) | {"if": True, "then": nested(listing("b"))},
        nested(listing("a")) | {"const": {"inner": AB}},
    ],
)
def test_narrowing_counts_names_from_other_branches_at_any_depth(schema):
    check(schema, [{"inner": AB}], [{"inner": AB | {"z": 0}}], strict=False)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"required": ["a"]},
        listing("a", additionalProperties=True),
        listing("a", additionalProperties=INTEGER),
        listing("a", required=["a"], minProperties=2),
    ],
)
def test_an_object_that_allows_others_is_not_narrowed(schema):
    assert admits(compiled(schema), AB)


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (listing("a", "b", oneOf=[{"required": ["a"]}, {"required": ["b"]}]), [{"a": 1}, {"b": 1}]),
        ({"oneOf": [{"const": n, "title": str(n)} for n in range(2000)]}, [1999]),
        (INTEGER | {"oneOf": [{"maximum": 0}, {"minimum": 1}]}, [0, 1]),
        ({"enum": [1, True, None], "not": {"const": True}}, [1, None]),
        ({"not": {"type": "null"}}, [1, {}]),
        ({"items": {"$ref": "#item"}, "$defs": {"a": {"$anchor": "item"} | INTEGER}}, [[1]]),
        ({"items": {"$ref": "#", "maxItems": 1}, "type": "array"}, [[[[]], []]]),
        ({"$ref": "#/a~1b/%C3%A9/0", "a/b": {"é": [INTEGER]}}, [1]),
        (STRING | {"format": "email", "maxLength": 255}, ["a.b+c@mail.example.org"]),
        (listing("a", "b", minProperties=1), [{"b": 1}]),
        (INTEGER | {"x-guidance": {"whitespace_pattern": "x"}, "format": "int64"}, [1]),
    ],
)
def test_schemas_written_by_hand(schema, allowed):
    check(schema, allowed)


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", pydantic.TypeAdapter(set[int]).json_schema()),
        ("contains", {"type": "array", "contains": INTEGER}),
        ("pattern", STRING | {"pattern": r"(a)\1"}),
        ("pattern", STRING | {"pattern": r"\bword"}),
        ("pattern", STRING | {"pattern": r"(a$)?b"}),
        ("pattern", STRING | {"pattern": "a)"}),
        ("format", STRING | {"format": "regex"}),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
        ("not", STRING | {"not": {"pattern": "a"}}),
        ("multipleOf", {"type": "number", "multipleOf": 1_000_003}),
        ("minimum", INTEGER | {"minimum": 1e30}),
        ("const", {"const": 2**53 + 1}),
        ("maxProperties", listing("a", "b", "c", maxProperties=2)),
        ("propertyNames", {"propertyNames": {"pattern": "a", "maxLength": 3}}),
        ("patternProperties", {"patternProperties": {"^(?!a)": INTEGER}}),
    ],
)
def test_a_keyword_beyond_a_grammar_is_refused_if_strict_and_else_skipped(keyword, schema, caplog):
    whole = {"type": "object", "properties": {"n": INTEGER, "it": schema}, "required": ["n", "it"]}
    named = f"`{keyword}` at '#/properties/it'"
    with pytest.raises(BadRequest, match=named):
        compiled(whole)
    for reply in check(whole, strict=False):
        assert isinstance(json.loads(reply)["n"], int)
    assert named in caplog.text


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested({"type": "text"}), "'#/properties/inner' is not a valid schema.*'text'"),
        ({"minimum": 10**400}, "not a valid schema"),
        ({"$ref": "https://example.org/schema"}, "is not in the schema"),
        ({"$id": "urn:a", "$ref": "http://["}, "not a valid URI"),
        ({"allOf": [INTEGER, STRING]}, "no value satisfies"),
        ({"allOf": [{"anyOf": [listing("a"), listing("b")]} for _ in range(40)]}, "too many"),
        (functools.reduce(lambda inner, _: {"items": inner}, range(900), {}), "too deeply"),
    ],
)
def test_a_faulty_schema_is_refused_even_if_not_strict(schema, cause):
    with pytest.raises(BadRequest, match=cause):
        compiled(schema, strict=False)


def test_a_bound_within_reach_holds_however_large():
    many = {"type": "array", "items": {"const": 0}, "maxItems": 100_000}
    schema = {
        "type": "array",
        "prefixItems": [many | {} for _ in range(8)] + [many | {"maxItems": 3}],
    }
    matcher = compiled(schema, max_tokens=200_000)
    assert admits(matcher, [[0] * 1000] + [[]] * 7 + [[0] * 3])
    assert not admits(matcher, [[]] * 8 + [[0] * 4])


NAMES = st.sampled_from("abc")
SCALARS = st.sampled_from([None, True, 0, 1, 1.5, "a", "bc"])
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])


def with_keywords(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    keywords = {
        "type": TYPES | st.lists(TYPES, min_size=1, unique=True),
        "const": SCALARS | st.dictionaries(NAMES, SCALARS),
        "enum": st.lists(SCALARS | st.lists(SCALARS, max_size=2), min_size=1),
        "properties": st.dictionaries(NAMES, inner, max_size=2),
        "required": st.lists(NAMES, unique=True),
        "patternProperties": st.dictionaries(st.just("^a"), inner),
        "pattern": st.sampled_from(["^a", "c$"]),
        "uniqueItems": st.just(True),
        "$ref": st.just("#/$defs/shared"),
        **dict.fromkeys(["additionalProperties", "propertyNames", "items", "not"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        **dict.fromkeys(["minimum", "exclusiveMaximum", "maxLength"], st.integers(0, 3)),
        **dict.fromkeys(["minItems", "maxItems", "maxProperties"], st.integers(0, 2)),
    }
    chosen = st.lists(st.sampled_from([*keywords, "properties", "required", "type"]), max_size=4)
    return chosen.flatmap(lambda names: st.fixed_dictionaries({n: keywords[n] for n in names}))


@settings(max_examples=150)
@given(
    with_keywords(
        st.recursive(st.booleans() | st.builds(dict, type=TYPES), with_keywords, max_leaves=6)
    )
)
def test_whatever_is_accepted_as_strict_is_obeyed(schema):
    shared = {"type": "object", "properties": {"a": {"$ref": "#/$defs/shared"}, "b": INTEGER}}
    schema = schema | {"$defs": {"shared": shared}}
    try:
        matcher = compiled(schema)
    except BadRequest:
        assume(False)
    assume("Unsatisfiable" not in matcher.get_error())
    validator = jsonschema_rs.validator_for(schema)
    assert [reply for reply in replies(matcher, 8) if not validator.is_valid(parsed(reply))] == []
