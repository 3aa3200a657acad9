"""Gemma 4 writes arguments as {city:<|"|>Oslo<|"|>,days:2}: JSON with bare keys and a token for the quote."""

import json
import re
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.schema import ANNOTATIONS, MAX_DEPTH, json_rule

_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ENFORCED = _NUMERIC | {"type", "const", "enum", "anyOf", "$ref", "$defs", "definitions", "$schema"}
_ENFORCED |= {
    "properties",
    "required",
    "additionalProperties",
    "items",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_FREE_KEY = r"/[^:,{}\[\]]+/"


class ArgumentRules:
    """Lark rules for a schema in this notation. `gaps` lists the keywords that they do not enforce."""

    def __init__(self, schema: dict[str, Any], prefix: str, quote: str) -> None:
        self.lines: list[str] = []
        self.gaps: list[str] = []
        self._prefix, self._quote = prefix, quote
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        self._named: dict[str, str] = {}
        self._pending: list[tuple[str, Any]] = []
        self.start = self._name("#", schema)
        while self._pending:
            name, target = self._pending.pop()
            self.lines.append(f"{name}: {self._value(target, 0)}")

    def _name(self, key: str, schema: Any) -> str:
        if key not in self._named:
            self._named[key] = f"{self._prefix}_ref{len(self._named)}"
            self._pending.append((self._named[key], schema))
        return self._named[key]

    def _rule(self, body: str) -> str:
        name = f"{self._prefix}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def _value(self, schema: Any, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise GrammarError(f"The schema nests deeper than the limit of {MAX_DEPTH}. Flatten it with $defs.")
        if not isinstance(schema, dict):
            self.gaps += [] if schema is True else ["a false schema"]
            return self._name("any", {})
        keywords = schema.keys() - ANNOTATIONS - {"$defs", "definitions", "$schema"}
        self.gaps += sorted(keywords - _ENFORCED)
        for key in ("$ref", "const", "enum", "anyOf"):
            if key in schema:
                self.gaps += (f"{other} beside {key}" for other in sorted(keywords - {key, "type"}))
                return self._alternatives(key, schema, depth)
        kinds = schema.get("type", _ALL_TYPES)
        return self._rule(
            " | ".join(self._typed(kind, schema, depth) for kind in ([kinds] if isinstance(kinds, str) else kinds))
        )

    def _alternatives(self, key: str, schema: dict[str, Any], depth: int) -> str:
        value = schema[key]
        if key == "anyOf":
            return self._rule(" | ".join(self._value(arm, depth + 1) for arm in value))
        if key == "$ref":
            try:
                return self._name(value, self._resolver.lookup(value).contents)
            except Unresolvable:
                raise GrammarError(f"The $ref {value!r} leads nowhere in the schema.") from None
        fits_type = jsonschema.Draft202012Validator({"type": schema.get("type", list(_ALL_TYPES))}).is_valid
        if not (options := list(filter(fits_type, value if key == "enum" else [value]))):
            raise GrammarError(f"No value of a {key} has the type beside it.")
        return self._rule(" | ".join(map(self._constant, options)))

    def _typed(self, kind: str, schema: dict[str, Any], depth: int) -> str:
        if kind == "string":
            length = f"{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"
            return f"{self._quote} /(?s:.){length}/ {self._quote}"
        if kind == "array":
            item, least, most = (
                self._value(schema.get("items", True), depth + 1),
                schema.get("minItems", 0),
                schema.get("maxItems"),
            )
            more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
            return '"[" "]"' if most == 0 else f'"[" ({item} {more}){"" if least else "?"} "]"'
        if kind == "object":
            return f'"{{" {self._members(schema, depth)} "}}"'
        return self._rule(json_rule({"type": kind, **{key: schema[key] for key in _NUMERIC & schema.keys()}}))

    def _members(self, schema: dict[str, Any], depth: int) -> str:
        required, extra = schema.get("required", []), schema.get("additionalProperties", True)
        properties = {**dict.fromkeys(required, extra), **schema.get("properties", {})}
        if not properties:
            member = extra is not False and f'{_FREE_KEY} ":" {self._value(extra, depth + 1)}'
            return f'({member} ("," {member})*)?' if member else ""
        # The template sorts keys, so that is the order that the model has learnt. `first` has written none yet.
        first = rest = '""'
        for name in sorted(properties, key=str.lower, reverse=True):
            member = f"{self._key(name)} {self._value(properties[name], depth + 1)} {rest}"
            is_optional = name not in required
            first = self._rule(member + f" | {first}" * is_optional)
            rest = self._rule(f'"," {member}' + f" | {rest}" * is_optional)
        return first

    def _key(self, name: str) -> str:
        if not re.fullmatch(_FREE_KEY[1:-1], name):
            raise GrammarError(f"Gemma 4 cannot write the key {name!r}. Use one without : , or brackets.")
        return json.dumps(name + ":", ensure_ascii=False)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {json.dumps(value, ensure_ascii=False)} {self._quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            return (
                '"{" '
                + ' "," '.join(f"{self._key(key)} {self._constant(item)}" for key, item in value.items())
                + ' "}"'
            )
        return self._rule(json_rule({"const": value}))


def to_json(text: str, quote: str) -> str:
    """Arguments in this notation as JSON. `quote` stands for the quote token."""
    parts = text.split(quote)
    parts[1::2] = (json.dumps(string) for string in parts[1::2])
    parts[::2] = (re.sub(r"(?<=[{,])[^:,{}\[\]]+(?=:)", lambda key: json.dumps(key[0]), bare) for bare in parts[::2])
    return "".join(parts)
