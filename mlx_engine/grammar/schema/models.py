"""A pydantic model's schema, corrected wherever it differs from what pydantic parses."""

import re
from decimal import Decimal
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from mlx_engine.grammar.schema.strings import FORMATS, REAL_DATE

_WORD = r"\p{L}\p{M}\p{Nd}\p{Pc}"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,9})?)?"
_ZONE = "([Zz]|[+-]([01][0-9]|2[0-3]):?[0-5][0-9])"
_AMOUNT = r"[0-9]+(\.[0-9]+)?"
_AMOUNTS = f"({_AMOUNT}[YMWD])*T({_AMOUNT}[HMS])+|({_AMOUNT}[YMWD])+"
# These formats of JSON Schema leave out values that pydantic itself writes.
_WIDER = {"duration": f"^-?P({_AMOUNTS})$", "uri": r"^[A-Za-z][A-Za-z0-9+.-]*:\S+$", "email": r"^[^\s@]+@[^\s@]+$"}
_DECIMAL = "x-decimal"
_STRING_OR_FRACTION = re.compile(r'"(?:[^"\\]|\\.)*+"|(-?[0-9]+\.[0-9]+(?:[eE][+-]?[0-9]+)?)')


def model_schema(model: Any) -> Any:
    return model.model_json_schema(schema_generator=_Corrected)


def parse(model: Any, text: str) -> Any:
    """pydantic reads a JSON number as a float, even for a Decimal. So one with too many digits goes in as text."""

    def exact(found: re.Match[str]) -> str:
        return f'"{found[1]}"' if found[1] and Decimal(found[1]) != Decimal(repr(float(found[1]))) else found[0]

    quoted = _STRING_OR_FRACTION.sub(exact, text)
    return model.model_validate_json(quoted if quoted != text and _DECIMAL in str(model_schema(model)) else text)


class _Corrected(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> dict[str, Any]:
        result = super().generate_inner(schema)
        if result.get("properties") == {}:  # a model with no fields would drop any key
            result.setdefault("additionalProperties", False)
        if version := re.fullmatch("uuid([1-8])", result.get("format", "")):
            result |= {"format": "uuid", "pattern": f"^.{{14}}{version[1]}.{{4}}[89ab]"}
        elif result.get("format") in _WIDER:
            result["pattern"] = _WIDER[result.pop("format")]
        elif result.get("format", FORMATS[0]) not in FORMATS:
            del result["format"]  # pydantic itself checks it, in `parsed`
        return result

    def str_schema(self, schema: Any) -> dict[str, Any]:
        """To pydantic, unlike JSON Schema, \\w is any letter of any script."""
        result = super().str_schema(schema)
        if "pattern" in result:
            result["pattern"] = re.sub(r"\[(?:\\.|[^\]\\])*\]|\\.", _with_unicode_words, result["pattern"])
        return result

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "pattern": f"^{REAL_DATE}([Tt ]{_time(schema)}){'?' * (not _is_aware(schema))}$"}

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "pattern": f"^{_time(schema)}$"}

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """As a number only, which a mask can hold to its bounds."""
        result = super().decimal_schema(schema)
        number = next((arm for arm in result.get("anyOf", ()) if arm.get("type") == "number"), {"type": "number"})
        places = {"multipleOf": float(f"1e-{schema['decimal_places']}")} if "decimal_places" in schema else {}
        return {_DECIMAL: True, **places, **number}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        result = super().dict_schema(schema)
        keys, values = schema.get("keys_schema", {}), result.get("additionalProperties", True)
        if keys.get("type") == "int":
            result |= {"patternProperties": {"^(0|-?[1-9][0-9]*)$": values}, "additionalProperties": False}
        elif "patternProperties" in result:
            result["additionalProperties"] = False
        elif allowed := self.resolve_ref_schema(result.get("propertyNames", {})).get("enum"):
            result["propertyNames"] = {"enum": list(map(str, allowed))}  # a key is text, even that of an IntEnum
        return result


def _is_aware(schema: Any) -> bool:
    return schema.get("tz_constraint") not in (None, "naive")


def _time(schema: Any) -> str:
    return _TIME if schema.get("tz_constraint") == "naive" else _TIME + _ZONE + "?" * (not _is_aware(schema))


def _with_unicode_words(piece: re.Match[str]) -> str:
    if piece[0].startswith("["):
        return re.sub(r"\\.(-(?=.))?", lambda e: _WORD + r"\-" * bool(e[1]) if e[0][1] == "w" else e[0], piece[0])
    return {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]"}.get(piece[0], piece[0])
