"""Checks a JSON Schema's keywords, and rewrites older drafts and OpenAPI's dialect as draft 2020-12."""

import difflib
import graphlib
import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.schema.strings import FORMATS, read_pattern

MAX_DEPTH = 50
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**1024


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_VALUES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value == math.floor(value) >= 0),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("pattern", "format", "$ref"), lambda value: isinstance(value, str)),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "type": lambda value: all(kind in TYPES for kind in (value if isinstance(value, list) else [value])),
    "const": lambda value: True,
    "enum": lambda value: isinstance(value, list),
    "uniqueItems": lambda value: isinstance(value, bool),
    "required": _is_names,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
}
_ONE_SCHEMA = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_ONE_SCHEMA |= {"unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_KEYWORDS = _VALUES.keys() | _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS
_ANNOTATIONS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly", "nullable"),
    *("$comment", "contentEncoding", "contentMediaType", "contentSchema", "discriminator", "additionalItems"),
    *("$schema", "$id", "id", "$anchor", "$defs", "definitions"),
}
_UNSUPPORTED = ("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor", "$vocabulary", "x-guidance")


class Document:
    """`root` has every target of a $ref, itself included, in one flat $defs.

    `is_lenient` passes over what says nothing that could be checked: an unknown keyword or format, and a $ref that
    leads nowhere.
    """

    def __init__(self, schema: Any, is_lenient: bool = False) -> None:
        self._is_lenient = is_lenient
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any, Any, str]] = []
        self._seen_keywords: set[str] = set()
        self._targets: dict[str, Any] = {}
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(_checked(schema, "#")))
        self.root: dict[str, Any] = {"$ref": self._refer(schema, resolver, "#"), "$defs": self._targets}
        paths = {}
        while self._pending:
            name, target, resolver, paths[name] = self._pending.pop()
            self._targets[name] = self._read(target, resolver, paths[name], 0)
        self._check_whole(paths)

    def target(self, reference: str) -> Any:
        return self._targets[reference.removeprefix("#/$defs/")]

    def applied_with(self, schemas: list[Any]) -> list[dict[str, Any]]:
        """The schemas, and each of their branches and conditions that may apply to the same value."""
        found: dict[int, dict[str, Any]] = {}
        unread = schemas[::-1]
        while unread:
            schema = unread.pop()
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                unread += reversed(_branches(schema))
                if "$ref" in schema:
                    unread.append(self.target(schema["$ref"]))
        return list(found.values())

    def _refer(self, target: Any, resolver: Any, path: str) -> str:
        if id(target) not in self._names:
            self._names[id(target)] = name = str(len(self._names))
            self._pending.append((name, target, resolver, path))
        return f"#/$defs/{self._names[id(target)]}"

    def _read(self, schema: Any, resolver: Any, path: str, depth: int) -> Any:
        if isinstance(_checked(schema, path), bool):
            return schema
        if depth > MAX_DEPTH:
            raise GrammarError(f"The schema nests deeper than the limit of {MAX_DEPTH}. Flatten it with $defs.")
        if depth and "$id" in schema:
            resolver = resolver.in_subresource(DRAFT202012.create_resource(schema))

        def inner(child: Any, *steps: object) -> Any:
            return self._read(child, resolver, "/".join(map(str, (path, *steps))), depth + 1)

        result: dict[str, Any] = {}
        for key, value in _modernised(schema).items():
            if key in _SCHEMA_LISTS and isinstance(value, list):
                result[key] = [inner(child, key, index) for index, child in enumerate(value)]
            elif key in _SCHEMA_MAPS and isinstance(value, dict):
                result[key] = {name: inner(child, key, name) for name, child in value.items()}
            elif key in _ONE_SCHEMA:
                result[key] = inner(value, key)
            elif key in _VALUES and _VALUES[key](value):
                result[key] = int(value) if key in _COUNTS else value
            elif key in _KEYWORDS:
                raise GrammarError(f"{key} at {path} cannot be {reprlib.repr(value)}. See the JSON Schema reference.")
            elif not self._is_lenient:
                _check_annotation(key, path)
        self._seen_keywords |= result.keys()
        self._read_strings(result, path)
        if "$ref" in result:
            self._read_reference(result, resolver, path)
        if isinstance(tag := schema.get("discriminator"), dict) and isinstance(tag.get("propertyName"), str):
            # pydantic leaves a tag with a default out of `required`, yet cannot parse the union without it.
            result["required"] = [*result.get("required", ()), tag["propertyName"]]
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def _read_strings(self, schema: dict[str, Any], path: str) -> None:
        for pattern in (*schema.get("patternProperties", ()), *([schema["pattern"]] if "pattern" in schema else ())):
            try:
                read_pattern(pattern)
            except GrammarError as error:
                raise GrammarError(f"The pattern {reprlib.repr(pattern)} at {path} {error}") from None
        if schema.get("format", FORMATS[0]) not in FORMATS:
            name = schema.pop("format")
            # Zod spells its formats out in a pattern, and OpenAPI's int32 says nothing about strings.
            if not (self._is_lenient or "pattern" in schema or "string" not in schema.get("type", "string")):
                raise GrammarError(
                    f"format {name!r} at {path} cannot be checked. Use a pattern, or one of {', '.join(FORMATS)}."
                )

    def _read_reference(self, schema: dict[str, Any], resolver: Any, path: str) -> None:
        reference = schema.pop("$ref")
        try:
            found = resolver.lookup(reference)  # an empty registry fetches nothing
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the last three: a pointer through a value
            if not self._is_lenient:
                raise GrammarError(f"The $ref {reference!r} at {path} leads nowhere in the schema.") from None
        else:
            schema["$ref"] = self._refer(found.contents, found.resolver, reference)

    def _check_whole(self, paths: dict[str, str]) -> None:
        if {"unevaluatedProperties", "patternProperties"} <= self._seen_keywords:
            # jsonschema would run these patterns itself, with no limit on their time.
            raise GrammarError("unevaluatedProperties cannot go with patternProperties. Use additionalProperties.")
        try:
            graphlib.TopologicalSorter({name: _same_value(each) for name, each in self._targets.items()}).prepare()
        except graphlib.CycleError as cycle:
            raise GrammarError(
                f"The $ref to {paths[cycle.args[1][0]]} leads back to itself, so it can never finish."
            ) from None


def _checked(schema: Any, path: str) -> Any:
    if not isinstance(schema, dict | bool):
        raise GrammarError(f"The schema at {path} must be an object or a boolean, not {reprlib.repr(schema)}.")
    if isinstance(schema, dict) and not isinstance(schema.get("$id", ""), str):
        raise GrammarError(f"$id at {path} must be text.")
    return schema


def _modernised(given: dict[str, Any]) -> dict[str, Any]:
    # Some generators write null for every keyword that they do not use.
    schema = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("dependencies"), dict):
        needs = schema.pop("dependencies").items()
        schema["dependentSchemas"] = {key: {"required": n} if isinstance(n, list) else n for key, n in needs}
    return schema


def _check_annotation(key: str, path: str) -> None:
    if key in _UNSUPPORTED:
        raise GrammarError(f"{key} at {path} is not supported. Remove it.")
    if key not in _ANNOTATIONS and not key.startswith("x-"):
        close = difflib.get_close_matches(key[:100], _KEYWORDS, 1, 0.75)
        cure = f"Did you mean {close[0]}?" if close else "Remove it."
        raise GrammarError(f"{key!r} at {path} is not a JSON Schema keyword. {cure}")


def _same_value(schema: Any) -> Iterator[str]:
    """The targets that apply to the very value that `schema` applies to."""
    if isinstance(schema, dict):
        if "$ref" in schema:
            yield schema["$ref"].removeprefix("#/$defs/")
        for part in _branches(schema):
            yield from _same_value(part)


def conditions(schema: dict[str, Any]) -> list[Any]:
    """The parts of a schema that apply to only some of its values."""
    parts = [schema[key] for key in ("if", "then", "else") if key in schema]
    return [*parts, *schema.get("dependentSchemas", {}).values()]


def _branches(schema: dict[str, Any]) -> list[Any]:
    parts = [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
    return [*parts, schema.get("not"), *conditions(schema)]
