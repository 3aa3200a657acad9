"""Reads a batch's JSONL input a line at a time, and turns a line into a request."""

import difflib
import hashlib
import json
import math
import string
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_engine.errors import InvalidRequestError, one_line
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.request import OPTION_NAMES
from mlx_engine.response import Response

if TYPE_CHECKING:
    from mlx_engine.engine import Engine

MAX_LINE = 16_000_000  # characters
_CONSTRAINTS: dict[str, Any] = {
    "grammar": Grammar.gbnf,
    "schema": Grammar.json_schema,
    "regex": Grammar.regex,
    "choice": Grammar.choice,
}
_FIELDS = ("id", "prompt", "messages", *OPTION_NAMES, *_CONSTRAINTS)
_LONG_OPTIONS = [name for name in OPTION_NAMES if len(name) > 5]  # short ones resemble ordinary fields


@dataclass(frozen=True)
class Line:
    number: int
    fields: dict[str, Any]
    problem: str | None = None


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
        fields = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except UnicodeEncodeError:
        return Line(number, {}, "It is not UTF-8. Save the file as UTF-8.")
    except json.JSONDecodeError as error:
        return Line(number, {}, f"It is not JSON ({error.msg} at column {error.colno}). Put one object on each line.")
    except (ValueError, RecursionError) as error:
        return Line(number, {}, f"It is not JSON ({one_line(error)}).")
    return Line(number, fields) if isinstance(fields, dict) else Line(number, {}, "It is not a JSON object.")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


class Template:
    """{name} stands for a line's field, and {{ and }} for braces. Nothing in a field is interpreted."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InvalidRequestError(f"--template is malformed ({error}). Write a brace as {{{{ or }}}}.") from None
        self.names = {name for _, name, _, _ in self._parts if name is not None}
        if "" in self.names or not self.names or any(spec or conversion for _, _, spec, conversion in self._parts):
            raise InvalidRequestError("--template needs plain fields such as {passage}. Write a brace as {{ or }}.")

    def fill(self, fields: dict[str, Any]) -> str:
        if missing := sorted(name for name in self.names if fields.get(name) is None):
            raise InvalidRequestError(f"It has no value for the template's {{{missing[0]}}}.")
        values = {name: fields[name] for name in self.names}
        texts = {n: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for n, v in values.items()}
        return "".join(literal + (texts[name] if name else "") for literal, name, _, _ in self._parts)


@dataclass(frozen=True)
class Job:
    """What the command line says about every request."""

    template: Template | None
    system: str | None
    raw: bool
    options: dict[str, Any]
    identity: dict[str, Any]  # all that affects the results, as JSON values

    def fingerprint(self, line: Line) -> str:
        """Tells this line's result from that of another input, model or option."""
        return hashlib.sha256(json.dumps([self.identity, line.fields], sort_keys=True).encode()).hexdigest()[:16]

    def submit(self, engine: "Engine", line: Line) -> Response:
        if line.problem:
            raise InvalidRequestError(line.problem)
        fields = self._own_fields(line.fields)
        options = self.options | {name: fields[name] for name in OPTION_NAMES if name in fields}
        if len(constraints := fields.keys() & _CONSTRAINTS) > 1:
            raise InvalidRequestError(f"A reply takes one constraint, not {' and '.join(sorted(constraints))}.")
        for kind in constraints:
            options["grammar"] = _constraint(kind, json.dumps(fields[kind]))
        if len(fields.keys() & {"prompt", "messages"}) != 1:
            raise InvalidRequestError('It needs either "prompt" or "messages". For other fields, use --template.')
        if self.raw or ("prompt" in fields and not (engine.tokenizer.chat_template_source or self.system)):
            return engine.complete(fields["prompt"], **options)
        return engine.chat(self._messages(fields), **options)

    def _own_fields(self, given: dict[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in given.items() if value is not None}
        if self.template:
            own = {name: fields[name] for name in _FIELDS if name in fields and name not in self.template.names}
            if clash := own.keys() & {"prompt", "messages"}:
                raise InvalidRequestError(f"--template would replace its {min(clash)!r}. Drop one of the two.")
            for name in fields.keys() - own.keys() - self.template.names:
                if close := difflib.get_close_matches(name, _LONG_OPTIONS, 1, 0.85):
                    raise InvalidRequestError(f"{name!r} is neither an option nor in the template. Is it {close[0]}?")
            return own | {"prompt": self.template.fill(fields)}
        if unknown := sorted(fields.keys() - set(_FIELDS)):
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
