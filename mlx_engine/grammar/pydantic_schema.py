"""A pydantic model's schema, tightened wherever pydantic's own allows what pydantic would not parse."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from mlx_engine.grammar.schema import REAL_DATE

_HINT_FORMATS = ("binary", "password", "path")  # any string will do
_NAIVE_DATETIME = "^{date}T([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]$"


def model_schema(model: Any) -> Any:
    return model.model_json_schema(schema_generator=_Tightened)


class _Tightened(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> dict[str, Any]:
        result = super().generate_inner(schema)
        if result.get("format") in _HINT_FORMATS:
            del result["format"]
        elif version := re.fullmatch("uuid([1-8])", result.get("format", "")):
            result |= {"format": "uuid", "pattern": f"^.{{14}}{version[1]}.{{4}}[89ab]"}
        return result

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": _NAIVE_DATETIME.format(date=REAL_DATE)}
        return super().datetime_schema(schema)

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """As a number only. Bounds keep its exponent within a float's."""
        result = super().decimal_schema(schema)
        number = next((arm for arm in result.get("anyOf", ()) if arm.get("type") == "number"), {"type": "number"})
        places = {"multipleOf": float(f"1e-{schema['decimal_places']}")} if "decimal_places" in schema else {}
        return {"minimum": -1e15, "maximum": 1e15, **places, **number}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        result = super().dict_schema(schema)
        keys, values = schema.get("keys_schema", {}), result.get("additionalProperties", True)
        names = self.resolve_ref_schema(result.get("propertyNames", {}))
        if allowed := names.get("enum") or ([names["const"]] if "const" in names else None):
            del result["propertyNames"]
            result |= {"properties": dict.fromkeys(map(str, allowed), values), "additionalProperties": False}
        elif keys.get("type") == "int":
            result |= {"patternProperties": {"^(0|-?[1-9][0-9]*)$": values}, "additionalProperties": False}
        elif "patternProperties" in result:
            result["additionalProperties"] = False
        return result
