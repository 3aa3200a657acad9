"""Prepares a JSON Schema for llguidance, so that each keyword is enforced or refused by name."""

import difflib
import json
import re
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark

from mlx_engine.errors import GrammarError
from mlx_engine.grammar import nodes
from mlx_engine.grammar.rules import unfinishable

MAX_DEPTH = 50
FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_VALUES = {
    *("type", "const", "enum", "required", "pattern", "format", "multipleOf"),
    *("$ref", "$id", "$anchor", "$schema"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_ENFORCED = _ONE_SCHEMA | _SCHEMA_LISTS | _SCHEMA_MAPS | _VALUES
ANNOTATIONS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "contentEncoding", "contentMediaType", "contentSchema", "discriminator"),
}
_UNSUPPORTED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor", "$vocabulary"),
}
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# With \u allowed, "\u0061ge" passes as an unlisted key, and then replaces "age" when it is parsed.
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
# In a schema as JSON: a character that only \u can write, as itself or as a regex escape.
_NEEDS_UNICODE_ESCAPE = re.compile(r"\x7f|\\u00(?:[01]|7[fF])|\\\\(?:x[01{]|x7[fF]|[uU]\{|U0|[av0])")
_LARGEST_EXACT = 2**53 - 1  # llguidance holds numbers as floats

# llguidance's formats allow the year 0, 29 February of any year and second 60, which Python cannot parse.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
REAL_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_REAL_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_STRICTER = {"date": f"^{REAL_DATE}", "time": f"^{_REAL_TIME}", "date-time": f"^{REAL_DATE}[Tt]{_REAL_TIME}"}


class _Walk(NamedTuple):
    closes_objects: bool
    lenient: bool
    open_objects: list[str]  # the paths of those that have both listed and unlisted keys


def json_rule(schema: Any, closes_objects: bool = False, lenient: bool = False) -> str:
    """The body of a Lark rule for `schema`.

    `closes_objects` forbids unlisted keys wherever the schema is silent, as suits a pydantic model.
    `lenient` leaves out what cannot be enforced, for a caller who validates the result.
    """
    walk = _Walk(closes_objects, lenient, [])
    prepared, open_objects = _prepare(schema, "#", 0, walk), walk.open_objects
    if prepared is False:
        raise GrammarError("The schema is false, so no reply can match it.")
    _check_recursion_ends(prepared)
    document = {} if prepared is True else prepared
    style = _STYLE | _NO_UNICODE_ESCAPES
    # Without \u, llguidance silently leaves such a character out of a const or a pattern.
    if _NEEDS_UNICODE_ESCAPE.search(re.sub(r'\[\^(?:\\.|[^\]"\\])*\]', "", json.dumps(document, ensure_ascii=False))):
        if open_objects and not lenient:
            raise GrammarError(
                "A control character in a const, enum, pattern or property name can be enforced only if "
                f"additionalProperties is false. Set it at {open_objects[0]}."
            )
        style = _STYLE
    return "%json " + json.dumps({**document, "x-guidance": {**style, "lenient": lenient}})


def _prepare(schema: Any, path: str, depth: int, walk: _Walk) -> Any:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise GrammarError(f"The schema at {path} must be an object or a boolean, not {type(schema).__name__}.")
    if depth > MAX_DEPTH:
        raise GrammarError(f"The schema nests deeper than the limit of {MAX_DEPTH}. Flatten it with $defs.")

    def inner(child: Any, *steps: object) -> Any:
        return _prepare(child, "/".join(map(str, (path, *steps))), depth + 1, walk)

    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in ANNOTATIONS or (key == "uniqueItems" and value is False) or (walk.lenient and key not in _ENFORCED):
            continue
        if key not in _ENFORCED:
            raise _refusal(key, path)
        if key in _SCHEMA_LISTS or (key == "items" and isinstance(value, list)):
            result[key] = [inner(child, key, i) for i, child in enumerate(_typed(value, list, key, path))]
        elif key in _SCHEMA_MAPS:
            result[key] = {name: inner(child, key, name) for name, child in _typed(value, dict, key, path).items()}
        else:
            result[key] = inner(value, key) if key in _ONE_SCHEMA else value
    if walk.lenient:
        result = {key: value for key, value in result.items() if _is_enforceable(key, value, result)}
        if "patternProperties" in schema and "patternProperties" not in result:
            result.pop("additionalProperties", None)  # it would now cover the keys that matched
    _close_gaps(result, schema.get("discriminator"), path)
    if walk.closes_objects and "properties" in result:
        result.setdefault("additionalProperties", False)
    if result.keys() & {"properties", "patternProperties"} and result.get("additionalProperties") is not False:
        walk.open_objects.append(path)
    return result


def _is_enforceable(key: str, value: Any, schema: dict[str, Any]) -> bool:
    try:
        _close_gaps({"required": schema.get("required", []), key: value}, None, "")
    except GrammarError:
        return False
    return True


def _close_gaps(schema: dict[str, Any], discriminator: Any, path: str) -> None:
    """Tightens the keywords that llguidance reads more loosely than a validator does."""
    if "pattern" in schema:
        schema["pattern"] = _ascii_classes(_typed(schema["pattern"], str, "pattern", path), "pattern", path)
    if "patternProperties" in schema:
        patterns = schema["patternProperties"].items()
        schema["patternProperties"] = {_ascii_classes(p, "patternProperties", path): s for p, s in patterns}
    if schema.get("format", FORMATS[0]) not in FORMATS:
        raise GrammarError(
            f"format {schema['format']!r} at {path} cannot be enforced. Use a pattern, or one of {', '.join(FORMATS)}."
        )
    if stricter := _STRICTER.get(schema.get("format", "")):
        schema["allOf"] = [*schema.get("allOf", []), {"pattern": stricter}]
    _keep_numbers_exact(schema, path)
    _make_bounds_inclusive(schema)
    required = _typed(schema.get("required", []), list, "required", path)
    if _typed(schema.get("minProperties", 0), (int, float), "minProperties", path) > max(1, len(required)):
        raise GrammarError(f"minProperties at {path} cannot be enforced: a key could repeat. Use required.")
    if isinstance(discriminator, dict) and "propertyName" in discriminator:
        # pydantic leaves a tag with a default out of `required`, yet cannot parse the union without it.
        for key in {"oneOf", "anyOf"} & schema.keys():
            schema[key] = [{"allOf": [arm, {"required": [discriminator["propertyName"]]}]} for arm in schema[key]]


def _keep_numbers_exact(schema: dict[str, Any], path: str) -> None:
    for key in schema.keys() & {
        "const",
        "enum",
        "multipleOf",
        "minimum",
        "maximum",
        "exclusiveMinimum",
        "exclusiveMaximum",
    }:
        value = schema[key]
        sign = -1 if key.endswith("inimum") else 1
        if key.endswith("imum") and isinstance(value, int | float) and sign * value > _LARGEST_EXACT:
            schema[key] = sign * _LARGEST_EXACT  # a bound such as int64's: tighter, so replies still meet it
        elif _has_inexact_number(value):
            raise GrammarError(f"{key} at {path} has a number past 2**53, which cannot be enforced. Use a string.")


def _make_bounds_inclusive(schema: dict[str, Any]) -> None:
    """llguidance lets a whole number through an exclusive bound when the other bound is close."""
    for exclusive, inclusive, sign in (("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)):
        bound: Any = schema.get(exclusive)
        if type(bound) in (int, float) and bound == int(bound) and schema.get("type") != "integer":
            just_inside = bound + sign * 10.0 ** -max(0, 12 - len(str(abs(int(bound)))))
            other = _typed(schema.get(inclusive, just_inside), (int, float), inclusive, "a number's schema")
            schema[inclusive] = sign * max(sign * just_inside, sign * other)
            del schema[exclusive]


def _has_inexact_number(value: Any) -> bool:
    numbers: list[str] = []
    json.loads(json.dumps(value), parse_int=numbers.append, parse_float=numbers.append)
    return any(abs(float(number)) > _LARGEST_EXACT for number in numbers)


def _check_recursion_ends(root: Any) -> None:
    """A schema that always requires another of itself would hold a reply until the context ends."""
    targets = {"#": root}
    for group in ("$defs", "definitions") if isinstance(root, dict) else ():
        targets |= {f"#/{group}/{name}": schema for name, schema in root.get(group, {}).items()}

    def needs(schema: Any) -> nodes.Node:
        if not isinstance(schema, dict):
            return nodes.EMPTY
        required = schema.get("required", ()) if schema.get("type") == "object" else ()
        has_items = schema.get("type") == "array" and bool(schema.get("minItems")) and "prefixItems" not in schema
        inside = [(value, name in required) for name, value in schema.get("properties", {}).items()]
        inside += [(schema.get("items"), has_items), *((part, True) for part in schema.get("allOf", []))]
        parts = [nodes.repeat(needs(value), int(is_needed), 1) for value, is_needed in inside]
        parts += (nodes.choice(map(needs, schema[key])) for key in ("anyOf", "oneOf") if schema.get(key))
        if str(schema.get("$ref")) in targets:
            parts.append(nodes.rule(schema["$ref"]))
        return nodes.sequence(parts)

    if stuck := unfinishable({name: needs(schema) for name, schema in targets.items()}, "#"):
        raise GrammarError(f"The $ref to {stuck} can never finish. Make its recursion optional.")


def _ascii_classes(pattern: str, key: str, path: str) -> str:
    """In JSON Schema, \\d and \\w are ASCII."""
    converted = regex_to_lark(pattern, "dw")
    # A class with every control character gets every escape from llguidance, even \" where it excludes that.
    converted = re.sub(r"(\\.)|\[\^([-\]]?)", lambda found: found[1] or r"[^\x00" + re.escape(found[2]), converted)
    if LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema({"type": "string", "pattern": converted})):
        raise GrammarError(
            f"{key} {pattern!r} at {path} cannot be enforced. Check its syntax; look-around, "
            r"back-references and \b are not supported."
        )
    return converted


def _typed(value: Any, kind: type | tuple[type, ...], key: str, path: str) -> Any:
    if not isinstance(value, kind):
        raise GrammarError(f"{key} at {path} cannot be a {type(value).__name__}. See the JSON Schema reference.")
    return value


def _refusal(key: str, path: str) -> GrammarError:
    if key in _UNSUPPORTED:
        return GrammarError(f"{key} at {path} cannot be enforced. Remove it, and check for it afterwards.")
    close = difflib.get_close_matches(key, _ENFORCED, 1, 0.75)
    cure = f"Did you mean {close[0]}?" if close else "Remove it."
    return GrammarError(f"{key!r} at {path} is not a JSON Schema keyword. {cure}")
