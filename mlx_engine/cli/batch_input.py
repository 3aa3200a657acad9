"""Reads a batch's JSONL input a line at a time, and turns a line into a request."""

import json
import secrets
import string
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_engine.errors import InvalidRequestError, one_line
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.request import OPTION_NAMES
from mlx_engine.response.response import Response
from mlx_engine.text import strict_json

if TYPE_CHECKING:
    from mlx_engine.engine import Engine

MAX_LINE = 16_000_000  # characters
_MARK = secrets.token_hex(16)
_CONSTRAINTS: dict[str, Any] = {
    "grammar": Grammar.gbnf,
    "schema": Grammar.json_schema,
    "regex": Grammar.regex,
    "choice": Grammar.choice,
}
_CHAT_OPTIONS = (
    "images",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "thinking",
    "reasoning_effort",
    "chat_template_kwargs",
    "continue_final_message",
)
OPTION_FIELDS = (*OPTION_NAMES, *_CHAT_OPTIONS, *_CONSTRAINTS)


@dataclass(frozen=True)
class Line:
    number: int
    fields: dict[str, Any]
    problem: str | None = None
    text: str = ""

    def as_written(self, name: str) -> str:
        """A field as JSON, with each number in the line's own digits. A float would turn 1.10 into 1.1."""
        value = json.loads(self.text, parse_float=lambda number: _MARK + number + _MARK)[name]
        return json.dumps(value, ensure_ascii=False).replace(f'"{_MARK}', "").replace(f'{_MARK}"', "")


def read_lines(path: Path) -> Iterator[Line]:
    # A bad byte is kept as a surrogate, so that it spoils only its own line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(text) == MAX_LINE and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = file.readline(MAX_LINE)
                yield Line(number, {}, f"It is over the limit of {MAX_LINE:,} characters.")
            elif text.strip():
                yield _parse(number, text)


def _parse(number: int, text: str) -> Line:
    try:
        text.encode()
        fields = strict_json.loads(text)
    except UnicodeEncodeError:
        return Line(number, {}, "It is not UTF-8. Save the file as UTF-8.")
    except json.JSONDecodeError as error:
        return Line(number, {}, f"It is not JSON ({error.msg} at column {error.colno}). Put one object on each line.")
    except ValueError as error:
        return Line(number, {}, f"It cannot be read whole ({one_line(error)}).")
    return Line(number, fields, text=text) if isinstance(fields, dict) else Line(number, {}, "It is not a JSON object.")


class Template:
    """{name} stands for a line's field, and {{ and }} for braces. Nothing in a field is interpreted."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InvalidRequestError(f"--template is malformed ({error}). Write a brace as {{{{ or }}}}.") from None
        self.names = {name for _, name, _, _ in self._parts if name is not None}
        if "" in self.names or not self.names or any(spec or conversion for _, _, spec, conversion in self._parts):
            raise InvalidRequestError("--template needs plain fields such as {passage}. Write a brace as {{ or }}.")

    def fill(self, line: Line) -> str:
        fields = line.fields
        if missing := sorted(name for name in self.names if fields.get(name) is None):
            raise InvalidRequestError(f"It has no value for the template's {{{missing[0]}}}.")
        texts = {name: fields[name] if isinstance(fields[name], str) else line.as_written(name) for name in self.names}
        return "".join(literal + (texts[name] if name else "") for literal, name, _, _ in self._parts)


@dataclass(frozen=True)
class Job:
    """What the command line says about every request."""

    template: Template | None
    option_fields: list[str]  # under a template, the fields that are options and not data
    system: str | None
    raw: bool
    options: dict[str, Any]
    folder: Path  # from which the paths of images start

    def submit(self, engine: "Engine", line: Line) -> Response:
        if line.problem:
            raise InvalidRequestError(line.problem)
        fields = self._own_fields(line)
        options = self.options | {name: fields[name] for name in (*OPTION_NAMES, *_CHAT_OPTIONS) if name in fields}
        if "images" in options:
            options["images"] = self.images_of(line)
        if len(constraints := fields.keys() & _CONSTRAINTS) > 1:
            raise InvalidRequestError(f"A reply takes one constraint, not {' and '.join(sorted(constraints))}.")
        for kind in constraints:
            options["grammar"] = _constraint(kind, json.dumps(fields[kind]))
        if len(fields.keys() & {"prompt", "messages"}) != 1:
            raise InvalidRequestError('It needs either "prompt" or "messages". For other fields, use --template.')
        needs_chat = [name for name in _CHAT_OPTIONS if name in options]
        if self.raw and needs_chat:
            raise InvalidRequestError(f"{needs_chat[0]} needs the chat template, which --raw leaves out.")
        if self.raw or (
            "prompt" in fields and not (engine.tokenizer.chat_template_source or self.system or needs_chat)
        ):
            return engine.complete(fields["prompt"], **options)
        return engine.chat(self._messages(fields), **options)

    def images_of(self, line: Line) -> list[Any]:
        """Each a path or a data: URL."""
        given = line.fields.get("images") if not self.template or "images" in self.option_fields else None
        listed: list[Any] = given if isinstance(given, list) else [given] * bool(given)
        is_path = [
            isinstance(each, str) and not each.startswith(("data:", "~")) and "://" not in each for each in listed
        ]
        return [self.folder / each if is_path[index] else each for index, each in enumerate(listed)]

    def data_named_as_options(self, line: Line) -> set[str]:
        """The fields that would count without the template, and that nothing uses."""
        named = {name for name in (*OPTION_FIELDS, "prompt", "messages") if line.fields.get(name) is not None}
        return named - self.template.names - set(self.options_in(line)) if self.template else set()

    def options_in(self, line: Line) -> list[str]:
        """The fields that are options in spite of the template."""
        return sorted(self._options_among(line.fields)) if self.template else []

    def reads_as_format_1_did(self, line: Line) -> bool:
        """Results in format 1 come from runs in which every option's name was an option, and tools were dropped."""
        unused = self.data_named_as_options(line)
        return unused.issubset(_CHAT_OPTIONS) and set(self.options_in(line)).isdisjoint(_CHAT_OPTIONS)

    def _options_among(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Under a template. OpenAI's tools and a true or false `thinking` could hardly be anything else."""
        assert self.template
        tools, names = fields.get("tools"), list(self.option_fields)
        if isinstance(tools, list) and tools and all(isinstance(tool, dict) and "function" in tool for tool in tools):
            names += [] if "tools" in self.template.names else ["tools", "tool_choice", "parallel_tool_calls"]
        if isinstance(fields.get("thinking"), bool) and "thinking" not in self.template.names:
            names.append("thinking")
        return {name: fields[name] for name in names if fields.get(name) is not None}

    def _own_fields(self, line: Line) -> dict[str, Any]:
        fields = {name: value for name, value in line.fields.items() if value is not None}
        if self.template:
            return self._options_among(fields) | {"prompt": self.template.fill(line)}
        if unknown := sorted(fields.keys() - {"id", "prompt", "messages", *OPTION_FIELDS}):
            raise InvalidRequestError(f"{unknown[0]!r} is not an option. Correct it, or use it in a --template.")
        if self.raw and "messages" in fields:
            raise InvalidRequestError('--raw takes "prompt", not "messages".')
        return fields

    def _messages(self, fields: dict[str, Any]) -> Any:
        if fields.get("prompt") == "":
            raise InvalidRequestError("The prompt is empty.")
        messages = fields.get("messages", [{"role": "user", "content": fields.get("prompt")}])
        if self.system and not isinstance(messages, list):
            raise InvalidRequestError('"messages" must be a list.')
        return [{"role": "system", "content": self.system}, *messages] if self.system else messages


@lru_cache(maxsize=32)  # lines often repeat a constraint
def _constraint(kind: str, value_as_json: str) -> Any:
    return _CONSTRAINTS[kind](json.loads(value_as_json))
