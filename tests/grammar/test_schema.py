import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from mlx_engine import Grammar, GrammarError


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=100)


class Owner(BaseModel):
    """Most of what pydantic emits."""

    name: str = Field(min_length=1, max_length=8, description="As written", examples=["Ann"])
    code: str = Field(pattern=r"^[A-Z]\d{2}/$")
    born: datetime.date
    colour: Colour | None = None
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    pair: tuple[int, bool] | None = None
    scores: dict[str, int] = {}
    seen: datetime.datetime | None = None
    key: uuid.UUID | None = None
    parent: "Owner | None" = None


ANN = {"name": "Ann", "code": "A12/", "born": "2024-02-29", "pets": [{"kind": "dog", "weight": 9.5}]}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def test_what_pydantic_writes_matches_its_own_schema():
    extras = {"colour": "red", "pair": [1, True], "scores": {"é": 1}, "seen": "2000-02-29T23:59:59Z"}
    owner = Owner(**ANN, **extras, key=uuid.UUID(int=7), parent=ANN)
    grammar, text = Grammar.json_schema(Owner), dumps(owner.model_dump(mode="json"))
    assert grammar.matches(text)
    assert grammar.parse(text) == owner


@pytest.mark.parametrize(
    "change",
    [
        {"name": ""},
        {"name": "123456789"},
        {"code": "A١٢/"},
        {"born": "2023-02-29"},
        {"born": "1900-02-29"},
        {"born": "0000-01-01"},
        {"seen": "2000-01-01T23:59:60Z"},
        {"pets": [{"kind": "cat", "lives": 10}]},
        {"pets": [{"kind": "dog", "weight": 0}]},
        {"pets": [{"lives": 1}]},
        {"pair": [1]},
        {"parent": {}},
        {"unlisted": 1},
    ],
    ids=str,
)
def test_what_pydantic_would_refuse_or_drop_does_not_match(change):
    grammar = Grammar.json_schema(Owner)
    assert grammar.matches(dumps(ANN))
    assert not grammar.matches(dumps(ANN | change))


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Annotated[float, Field(gt=0, le=0.5)], 0.25, 0),
        (Annotated[float, Field(ge=-1.5, lt=-1)], -1.25, -1),
        (Annotated[str, Field(pattern='^[^-"\\\\]*$')], "a\nb", 'a"b'),
        (Annotated[decimal.Decimal, Field(ge=0, decimal_places=2)], 1.25, "abc"),
        (dict[int, bool], {"-3": True}, {"a": True}),
        (dict[Colour, int], {"red": 1}, {"blue": 1}),
        (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}),
        (dict[Annotated[str, Field(pattern="^[a-z]+$")], bool], {"a": True}, {"A1": 9}),
        (pydantic.NaiveDatetime, "2024-02-29T10:00:00", "2024-02-29T10:00:00Z"),
        (pydantic.UUID4, str(uuid.UUID(int=7, version=4)), str(uuid.UUID(int=7))),
        (datetime.datetime, "2024-02-29T10:00:00", "2024-02-29T24:00:00"),
        (pydantic.AwareDatetime, "2024-02-29T10:00:00.5+01:00", "2024-02-29T10:00:00"),
        (datetime.time, "10:30:00", "10"),
        (datetime.timedelta, "-P1DT1H5.5S", "P"),
        (pydantic.HttpUrl, "https://a.example/Köln", "a b"),
        (ipaddress.IPv6Address, "::ffff:1.2.3.4", "::ffff:1.2.3.256"),
        (decimal.Decimal, 2 * 10**15, None),
        (pathlib.Path, "a/b", 1),
        (pydantic.SecretStr, "a", 1),
    ],
    ids=range(19),
)
def test_a_field_matches_only_what_pydantic_parses(kind, good, bad):
    grammar = Grammar.json_schema(pydantic.create_model("Holder", value=(kind, ...)))
    assert grammar.matches(dumps({"value": good}))
    assert grammar.parse(dumps({"value": good}))
    assert not grammar.matches(dumps({"value": bad}))


def test_a_decimal_keeps_every_digit():
    grammar = Grammar.json_schema(pydantic.create_model("Price", value=(decimal.Decimal, ...), note=(str, ...)))
    price = grammar.parse('{"value": 1234567.123456789012, "note": "0.12345678901234567890"}')
    assert (str(price.value), price.note) == ("1234567.123456789012", "0.12345678901234567890")


_ARMS = {"a": {"required": ["a"]}, "b": {"required": ["b"]}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "nullable": True}, None, 1),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}, {"a": 1}, {"a": ""}),
        ({"propertyNames": {"maxLength": 1}}, {"a": 1}, {"ab": 1}),
        ({"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}], "$defs": _ARMS}, {"b": 1}, {"a": 1, "b": 1}),
        ({"uniqueItems": True}, [1, True], [1, 1.0]),
        ({"pattern": r"^(?!\.)[a-z.]+$"}, "a.b", ".ab"),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": 2}, {"a": 1}),
        ({"not": {"const": 2}}, 1, 2),
        ({"enum": [[2**53 + 1]]}, [2**53 + 1], [2**53]),
    ],
    ids=range(9),
)
def test_schemas_that_people_send_are_held_or_checked(schema, good, bad):
    grammar = Grammar.json_schema(schema)
    assert (grammar.matches(dumps(good)), grammar.matches(dumps(bad))) == (True, False)


@pytest.mark.parametrize("before", ["", "(?!x)"])
@pytest.mark.parametrize(
    ("pattern", "good"),
    [
        ("[+--]", "+,-"),
        ("[--/]", "-./"),
        ("[a-b-d]", "-abd"),
        (r"[\d-a]", "-1a"),
        (r"[\x61-\u0062-]", "-ab"),
        ("[a&&b^]", "&^ab"),
        ("[^]", "\n&+,-./1[]^abcd"),
        ("[^]]", "\n&+,-./1[^abcd"),
        ("[^][]", "\n&+,-./1^abcd"),
        (r"[^-\s+-1]", "&[]^abcd"),
    ],
)
def test_a_class_of_characters_is_read_as_in_javascript(before, pattern, good):
    grammar = Grammar.json_schema({"type": "string", "pattern": f"^{before}{pattern}$"})
    assert "".join(char for char in "\n&+,-./1[]^abcd" if grammar.matches(dumps(char))) == good


_A = {"properties": {"a": {}}}


@pytest.mark.parametrize(
    ("schema", "keys"),
    [
        (_A, "a"),
        (_A | {"additionalProperties": True}, "abc"),
        (_A | {"additionalProperties": {"type": "integer"}}, "abc"),
        (_A | {"unevaluatedProperties": False}, "a"),
        (_A | {"patternProperties": {"^b": {}}}, "ab"),
        (_A | {"propertyNames": {"pattern": "[ab]"}}, "ab"),
        (_A | {"dependentRequired": {"x": ["b"]}}, "ab"),
        (
            _A | {"if": {"required": ["a"]}, "then": {"$ref": "#/$defs/b"}, "$defs": {"b": {"properties": {"b": {}}}}},
            "ab",
        ),
        ({"allOf": [_A, {"properties": {"b": {}}}]}, "ab"),
        (_A | {"anyOf": [{"properties": {"b": {}}}, {"type": "null"}]}, "ab"),
        ({"properties": {}}, "abc"),
        ({"type": "object"}, "abc"),
    ],
    ids=range(12),
)
def test_an_object_that_lists_its_keys_gets_no_others_unless_it_asks(schema, keys):
    grammar = Grammar.json_schema(schema)
    assert "".join(key for key in "abc" if grammar.matches(dumps({"a": 1, key: 1}))) == keys


@pytest.mark.parametrize("needs", [{"required": ["b"]}, {"minProperties": 2}], ids=str)
def test_an_object_may_have_the_unlisted_keys_that_it_needs(needs):
    assert Grammar.json_schema(_A | needs).matches('{"a": 1, "b": 2}')


def test_a_model_with_no_fields_gets_no_keys():
    grammar = Grammar.json_schema(pydantic.create_model("Empty"))
    assert (grammar.matches("{}"), grammar.matches('{"a": 1}')) == (True, False)


def test_whitespace_is_fixed():
    grammar = Grammar.json_schema({"type": "object"})
    texts = ['{"a": [1, 2]}', '{"a":[1,2]}', '{ "a": [1, 2]}', '{"a": [1, 2]}\n']
    assert [grammar.matches(text) for text in texts] == [True, False, False, False]


def test_an_escaped_key_cannot_smuggle_a_value_past_its_property():
    grammar = Grammar.json_schema({"properties": {"age": {"type": "integer"}}, "additionalProperties": True})
    assert not grammar.matches(r'{"\u0061ge": "x"}')


@pytest.mark.parametrize("string", [{"const": "a\x01b"}, {"pattern": r"^a\x01b$"}])
def test_a_control_character_is_never_left_out(string):
    grammar = Grammar.json_schema({"properties": {"a": string}})
    assert (grammar.matches(r'{"a": "a\u0001b"}'), grammar.matches('{"a": "ab"}')) == (True, False)


def test_a_bound_too_large_for_a_float_is_never_exceeded():
    grammar = Grammar.json_schema({"type": "integer", "maximum": 2**53 + 3})
    assert [grammar.matches(str(2**53 + offset)) for offset in (-1, 4)] == [True, False]


def test_a_chain_of_5000_references_does_not_overflow_the_stack():
    links = {f"a{n}": {"type": "array", "items": {"$ref": f"#/$defs/a{n + 1}"}} for n in range(5000)}
    assert Grammar.json_schema({"$ref": "#/$defs/a0", "$defs": {**links, "a5000": {}}}).matches("[[]]")


def test_a_property_may_have_a_keywords_name():
    grammar = Grammar.json_schema({"properties": {"not": {"const": {"if": 1}}, "title": {"type": "null"}}})
    assert grammar.matches('{"not": {"if": 1}, "title": null}')
    assert not grammar.matches('{"title": 1}')


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"items": {"$dynamicRef": "#a"}}, "dynamicRef at #/items"),
        ({"pattern": "^a{1000000}$"}, "limit of 100,000"),
        ({"maxlength": 3}, "Did you mean maxLength"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"pattern": "(a"}, "pattern"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "never finish"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "never finish"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"properties": []}, "properties"),
        ({"const": float("nan")}, "JSON"),
        (False, "false"),
        ('{"type": "object"}', "dict or a pydantic model"),
        (json.loads('{"items": ' * 60 + "{}" + "}" * 60), "limit of 50"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, reason):
    with pytest.raises(GrammarError, match=reason):
        Grammar.json_schema(schema)


def test_no_invalid_instance_of_the_json_schema_suite_is_accepted(shared):
    accepted, wrong = 0, []
    for file in sorted((shared / "grammar/json-schema-suite").glob("*.json")):
        for group in json.loads(file.read_bytes()):
            try:
                grammar = Grammar.json_schema(group["schema"])
            except GrammarError:
                continue
            matched = [case for case in group["tests"] if grammar.matches(dumps(case["data"]))]
            accepted += len(matched)
            wrong += [(file.name, group["description"], case["data"]) for case in matched if not case["valid"]]
    assert wrong == []
    assert accepted >= 480  # a valid object with a key that its schema does not list is not among them
