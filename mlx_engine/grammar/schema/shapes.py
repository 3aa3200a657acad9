"""The values that a schema allows, as a graph of plain shapes with no $ref, allOf or anyOf left in it.

A keyword that has no place in a shape, such as `not`, is left to the checker.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from llguidance import LLMatcher

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.schema.checker import Checker, identity
from mlx_engine.grammar.schema.document import TYPES, Document, conditions
from mlx_engine.grammar.schema.numbers import Number
from mlx_engine.grammar.schema.strings import read_pattern, string_rule

MAX_STEPS = 200_000
_STEPS_A_PATTERN = 50
_STRING = {"type": "string"}
_ABOUT_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_NO_COUNT = 2**31  # a count that no reply can reach


@dataclass(eq=False)
class Shape:
    """Any one of `options`. With none, no value fits, and `why_empty` says why."""

    options: list["Option"] = field(default_factory=list)
    why_empty: str = "it is false"


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any


@dataclass(frozen=True)
class Text:
    least: int = 0
    most: int | None = None
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    length: int = 0  # no less than that of its shortest value

    @property
    def has_form(self) -> bool:
        return bool(self.patterns or self.formats)


@dataclass(frozen=True, eq=False)
class Array:
    first: tuple[Shape, ...]
    rest: Shape
    least: int
    most: int | None
    is_unique: bool

    def item(self, index: int) -> Shape:
        return self.first[index] if index < len(self.first) else self.rest


@dataclass(frozen=True, eq=False)
class Object:
    members: dict[str, Shape]  # in the schema's order
    required: frozenset[str]
    others: tuple[tuple[Shape, Shape], ...]  # the keys that are not listed, and their values
    least: int
    most: int | None

    def values_of(self, key: str) -> list[Shape]:
        values = [self.members[key]] if key in self.members else [value for _, value in self.others]
        return [value for value in values if value.options]


Option = Constant | Text | Number | Array | Object
Parts = list[dict[str, Any]]  # schemas that a value must all meet


class Shapes:
    """Every option that is left has a finite value, so a reply never walks into a dead end."""

    def __init__(self, document: Document, checker: Checker) -> None:
        self._document, self._checker = document, checker
        self._known: dict[tuple[int, ...], tuple[Shape, list[Any]]] = {}
        self._pending: list[tuple[Shape, list[Any]]] = []
        self._steps = 0
        self.root = self._shape([document.target(document.root["$ref"])])
        while self._pending:
            shape, schemas = self._pending.pop()
            for parts in self._alternatives(schemas):
                shape.options += self._options(parts, shape)
        self.all = [shape for shape, _ in self._known.values()]
        self.longest_forced = _prune(self.all, self.root)

    def _shape(self, schemas: list[Any]) -> Shape:
        self._spend(1 + len(schemas))
        distinct = {id(schema): schema for schema in map(self._followed, schemas) if schema not in (True, {})}
        if (key := tuple(distinct)) not in self._known:
            self._known[key] = (Shape(), list(distinct.values()))  # the list keeps those ids in use
            self._pending.append(self._known[key])
        return self._known[key][0]

    def _followed(self, schema: Any) -> Any:
        is_reference = isinstance(schema, dict) and schema.keys() == {"$ref"}
        return self._document.target(schema["$ref"]) if is_reference else schema

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise GrammarError(
                f"The schema takes over the limit of {MAX_STEPS:,} steps to read. Make it smaller, with fewer "
                "combinations of allOf and anyOf."
            )

    def _alternatives(self, schemas: list[Any]) -> Iterator[Parts]:
        """One list for each way of choosing among the anyOfs and oneOfs."""
        ways: list[tuple[list[Any], dict[int, Any], list[list[Any]]]] = [(schemas[::-1], {}, [])]
        while ways:
            unread, parts, choices = ways.pop()
            while unread and unread[-1] is not False:
                self._spend(1)
                if (schema := unread.pop()) is not True and id(schema) not in parts:
                    parts[id(schema)] = schema
                    unread += reversed(schema.get("allOf", ()))
                    unread += [self._document.target(schema["$ref"])] if "$ref" in schema else []
                    choices += (schema[key] for key in ("anyOf", "oneOf") if key in schema)
            if not unread and choices:
                self._spend(len(choices[0]) * len(parts))
                ways += (([arm], dict(parts), choices[1:]) for arm in reversed(choices[0]))
            elif not unread:
                yield list(parts.values())

    def _options(self, parts: Parts, shape: Shape) -> Iterator[Option]:
        shape.why_empty = f"nothing meets its {', '.join(dict.fromkeys(key for part in parts for key in part))}"
        kinds = set(TYPES)
        for named in _each(parts, "type"):
            allowed = {named} if isinstance(named, str) else set(named)
            kinds &= allowed | ({"integer"} if "number" in allowed else set())
        if (constants := self._constants(parts)) is not None:
            yield from (Constant(_as_typed(value, kinds)) for value in constants)
            return
        yield from (Constant(v) for v, kind in ((None, "null"), (True, "boolean"), (False, "boolean")) if kind in kinds)
        if "integer" in kinds and (number := Number.within(parts, "number" not in kinds)).is_possible:
            self._spend(0 if number.is_free else _STEPS_A_PATTERN)
            yield number
        for kind, read in (("string", self._text), ("array", self._array), ("object", self._object)):
            if kind in kinds and (option := read(parts)):
                yield option

    def _constants(self, parts: Parts) -> list[Any] | None:
        for index, part in enumerate(parts):
            if "const" in part or "enum" in part:
                key = "const" if "const" in part else "enum"
                values = {identity(value): value for value in ([part[key]] if key == "const" else part[key])}
                self._spend(len(values))
                rest = {name: value for name, value in part.items() if name != key}
                return self._checker.valid_among(list(values.values()), [rest, *parts[:index], *parts[index + 1 :]])
        return None

    def _text(self, parts: Parts) -> Text | None:
        least, most = _counts(parts, "Length")
        patterns, formats = list(map(read_pattern, _each(parts, "pattern"))), tuple(_each(parts, "format"))
        held = tuple(pattern.held for pattern in patterns if pattern.held is not None)
        if most is not None and most < least:
            return None
        if held or formats:
            self._spend(_STEPS_A_PATTERN)
            if not (problem := LLMatcher.validate_grammar(f"start: {string_rule(held, formats, least, most)}")):
                return Text(least, most, held, formats, least + sum(pattern.length for pattern in patterns))
            if "Unsatisfiable" in problem:
                return None
        return Text(least, most, length=least)

    def _array(self, parts: Parts) -> Array | None:
        def item(index: int) -> Shape:
            listed = [(part.get("prefixItems", ()), part.get("items", True)) for part in parts]
            return self._shape([first[index] if index < len(first) else rest for first, rest in listed])

        least, most = _counts(parts, "Items")
        count = max(map(len, _each(parts, "prefixItems")), default=0)
        array = Array(tuple(map(item, range(count))), item(count), least, most, any(_each(parts, "uniqueItems")))
        return array if most is None or least <= most else None

    def _object(self, parts: Parts) -> Object | None:
        required = [key for keys in _each(parts, "required") for key in keys]
        names = [self._followed(schema) for schema in _each(parts, "propertyNames")]
        only = self._constants([schema for schema in names if isinstance(schema, dict)])
        listed = [key for keys in (*_each(parts, "properties"), required, only or ()) for key in keys]
        least, most = _counts(parts, "Properties")
        is_closed = _is_closed(parts, needs_more=least > len(set(filter(_is_key, listed))))
        if is_closed:
            listed += self._keys_in_conditions(parts)
        keys = list(dict.fromkeys(filter(_is_key, listed)))
        allowed = set(self._checker.valid_among(keys, names))
        members = {key: self._shape(self._of_key(key, parts) if key in allowed else [False]) for key in keys}
        # A key that matches a pattern may also take the place of an additional one. The checker sees to that.
        ways = [
            [({"pattern": pattern}, value) for pattern, value in part.get("patternProperties", {}).items()]
            + [(True, part.get("additionalProperties", True))]
            for part in parts
        ]
        others = tuple(
            (self._shape([_STRING, *names, *(key for key, _ in way)]), self._shape([value for _, value in way]))
            for way in (product(*ways) if only is None else ())
            if not is_closed or any(key is not True for key, _ in way)
        )
        is_possible = most is None or most >= max(least, len(set(required)))
        return Object(members, frozenset(required), others, least, most) if is_possible else None

    def _keys_in_conditions(self, parts: Parts) -> list[str]:
        """A closed object may still have the keys that `then` or a dependency asks for."""
        conditional = self._document.applied_with([schema for part in parts for schema in conditions(part)])
        self._spend(len(conditional))
        keys: list[str] = []
        for schema in (*parts, *conditional):
            keys += [*schema.get("properties", ()), *schema.get("required", ())]
            for needed in schema.get("dependentRequired", {}).values():
                keys += needed
        return keys

    def _of_key(self, key: str, parts: Parts) -> list[Any]:
        schemas = []
        for part in parts:
            by_pattern = part.get("patternProperties", {})
            self._spend(len(by_pattern))
            own = [by_pattern[pattern] for pattern in self._checker.patterns_in(key, list(by_pattern))]
            own += [part["properties"][key]] if key in part.get("properties", ()) else []
            schemas += own or [part.get("additionalProperties", True)]
        return schemas


def _each(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _is_key(value: Any) -> bool:
    return isinstance(value, str)


def _is_closed(parts: Parts, needs_more: bool) -> bool:
    """An object that lists its keys gets no others unless it asks for them. A model would invent keys without end."""
    allows_others = any(part.get(keyword, False) is not False for part in parts for keyword in _ABOUT_OTHER_KEYS)
    return any(_each(parts, "properties")) and not (allows_others or needs_more)


def _as_typed(value: Any, kinds: set[str]) -> Any:
    """An integer is written as 1 only, and a whole float as 1.0 or 1."""
    if type(value) not in (int, float) or len(kinds) == len(TYPES):
        return value
    return int(value) if "number" not in kinds else float(value) if abs(value) < 2**53 else value


def _counts(parts: Parts, what: str) -> tuple[int, int | None]:
    most = min(_each(parts, f"max{what}"), default=_NO_COUNT)
    return min(max(_each(parts, f"min{what}"), default=0), _NO_COUNT), most if most < _NO_COUNT else None


def _needs(option: Option) -> tuple[int, list[tuple[Shape, int]]]:
    """The characters of its own that an option must have, and the shapes that it must hold, with their counts."""
    if isinstance(option, Array):
        more = option.least - len(option.first)
        return 2 * option.least, [(s, 1) for s in option.first[: option.least]] + [(option.rest, more)] * (more > 0)
    if isinstance(option, Object):
        return sum(len(key) + 6 for key in option.required), [(option.members[key], 1) for key in option.required]
    if isinstance(option, Constant):
        return len(json.dumps(option.value)), []
    return option.length if isinstance(option, Text) else 1, []


def _prune(shapes: list[Shape], root: Shape) -> int:
    """Drops the options that have no finite value. Gives the most characters that any of the others can force."""
    users, missing = defaultdict(list), {}
    every = [(shape, option) for shape in shapes for option in shape.options]
    for shape, option in every:
        missing[id(option)] = needed = {inner for inner, _ in _needs(option)[1]}
        for inner in needed:
            users[inner].append((shape, option))
    ready = [(shape, option) for shape, option in every if not missing[id(option)]]
    lengths: dict[Shape, int] = {}
    longest = 0
    for shape, option in ready:  # it grows as we go
        own, inside = _needs(option)
        length = min(own + sum(lengths[inner] * count for inner, count in inside), _NO_COUNT)
        longest = max(longest, length)
        lengths.setdefault(shape, length)
        for user in users.pop(shape, ()):
            missing[id(user[1])].remove(shape)
            ready += [] if missing[id(user[1])] else [user]
    if root not in lengths:
        seen = set()
        while root.options and root not in seen:
            seen.add(root)
            root = next(iter(missing[id(root.options[0])]))
        why = "its recursion can never finish" if root.options else root.why_empty
        raise GrammarError(f"No value can match the schema: {why}.")
    for shape in shapes:
        shape.options = [option for option in shape.options if not missing[id(option)]]
    return longest
