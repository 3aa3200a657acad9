"""Checks tool declarations and `tool_choice`, and a finished call's arguments."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import jsonschema
from referencing import Registry

from mlx_engine.errors import GrammarError, InvalidRequestError, one_line
from mlx_engine.grammar.grammar import MAX_CHARACTERS, Grammar
from mlx_engine.grammar.schema import FORMATS

MAX_TOOLS = 128
Tools = Sequence[Mapping[str, Any]]
ToolChoice = str | Mapping[str, Any]
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


@dataclass(frozen=True)
class Tool:
    """Hashable, so that a grammar is built once for the tools that an agent sends with every request."""

    name: str
    description: str
    parameters_json: str
    is_strict: bool

    @classmethod
    def checked(cls, declared: Any) -> Self:
        function = declared.get("function") if isinstance(declared, Mapping) else None
        if not isinstance(function, Mapping) or declared.get("type", "function") != "function":
            raise InvalidRequestError(
                f'Each of tools must be {{"type": "function", "function": {{...}}}}, not {reprlib.repr(declared)}.'
            )
        name, description = function.get("name"), function.get("description") or ""
        if not (isinstance(name, str) and _NAME.fullmatch(name) and isinstance(description, str)):
            raise InvalidRequestError(
                f"The tool {reprlib.repr(name)} needs a name of letters, digits, _ . or -, and text as its description."
            )
        parameters = function.get("parameters") or {"properties": {}}
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise InvalidRequestError(f"The parameters of the tool {name} must be the schema of an object.")
        parameters = {key: value for key, value in parameters.items() if value is not None}
        properties, required = parameters.get("properties"), parameters.get("required")
        if isinstance(properties, Mapping) and isinstance(required, list | tuple):
            # Arguments must come in the listed order, and models like to write the required ones first.
            parameters["properties"] = dict(sorted(properties.items(), key=lambda item: item[0] not in required))
        try:
            text = json.dumps({"type": "object", **parameters}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The parameters of the tool {name} are not JSON ({one_line(error)}).") from None
        return cls(name, description, text, bool(function.get("strict")))

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(json.loads(self.parameters_json))

    @property
    def closed_parameters(self) -> dict[str, Any]:
        """With no argument that it does not list, which the function would not expect."""
        schema = self.parameters
        is_plain = schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref", "patternProperties"))
        if is_plain and "properties" in schema and set(schema.get("required", ())) <= schema["properties"].keys():
            schema.setdefault("additionalProperties", False)
        return schema

    @property
    def declaration(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    def check_schema(self) -> None:
        _validator(self)

    def check_arguments(self, arguments: dict[str, Any]) -> None:
        if error := next(_validator(self).iter_errors(arguments), None):
            raise GrammarError(
                f"The model's call to {self.name} breaks the tool's {error.validator} at {error.json_path}, which "
                "can be checked only afterwards. Ask again, or simplify the schema."
            )


@lru_cache(maxsize=2 * MAX_TOOLS)
def _validator(tool: Tool) -> Any:
    schema = {key: value for key, value in tool.parameters.items() if key != "$schema"}
    drafts: list[Any] = [jsonschema.Draft202012Validator, jsonschema.Draft7Validator]
    for draft in drafts:
        try:
            draft.check_schema(schema, format_checker=None)  # Python's `re` is no judge of a pattern
        except (jsonschema.SchemaError, RecursionError) as error:
            reason = one_line(getattr(error, "message", error))
        else:
            kind = jsonschema.validators.extend(draft, {"format": _check_format, "pattern": _check_pattern})
            return kind(schema, registry=Registry())  # with a registry of its own, it never fetches a remote $ref
    raise GrammarError(f"The parameters of the tool {tool.name} are not a JSON Schema: {reason}")


def _check_format(validator: Any, name: str, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    """jsonschema passes most formats unless further packages are installed, so our own grammars judge."""
    if name in FORMATS and isinstance(value, str) and not _string_matches({"format": name}, value):
        yield jsonschema.ValidationError(name)


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str):
        try:
            is_match = _string_matches({"pattern": pattern}, value)
        except GrammarError:
            is_match = bool(re.search(pattern, value, re.ASCII))  # it has the look-around that grammars lack
        if not is_match:
            yield jsonschema.ValidationError(pattern)


def _string_matches(keywords: dict[str, str], value: str) -> bool:
    return Grammar.json_schema({"type": "string", **keywords}).matches(json.dumps(value, ensure_ascii=False))


@dataclass(frozen=True)
class Toolbox:
    shown: tuple[Tool, ...] = ()
    callable: tuple[Tool, ...] = ()
    is_required: bool = False
    is_parallel: bool = True

    @classmethod
    def checked(cls, declared: Tools | None, choice: ToolChoice | None, parallel: bool | None) -> Self:
        if not isinstance(declared, list | tuple | None) or len(declared or ()) > MAX_TOOLS:
            raise InvalidRequestError(f"tools must be a list of up to {MAX_TOOLS}, not {reprlib.repr(declared)}.")
        tools = tuple(map(Tool.checked, declared or ()))
        if len({tool.name for tool in tools}) < len(tools):
            raise InvalidRequestError("Two of the tools have the same name. Rename one.")
        if sum(len(tool.parameters_json) + len(tool.description) for tool in tools) > MAX_CHARACTERS:
            raise InvalidRequestError(f"The tools are over the limit of {MAX_CHARACTERS:,} characters in all.")
        if choice == "none":
            return cls()
        if choice in (None, "auto") or (choice == "required" and tools):
            return cls(tools, tools, choice == "required", parallel is not False)
        function = choice.get("function") if isinstance(choice, Mapping) else None
        if named := tuple(
            tool for tool in tools if isinstance(function, Mapping) and tool.name == function.get("name")
        ):
            return cls(tools, named, True, False)
        raise InvalidRequestError(
            'tool_choice must be "auto", "none" or, given tools, "required" or {"type": "function", "function": '
            f'{{"name": one of them}}}}, not {reprlib.repr(choice)}.'
        )
