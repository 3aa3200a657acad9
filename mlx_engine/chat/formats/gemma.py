"""Gemma 4's: {city:<|"|>Oslo<|"|>,days:2} is JSON with bare keys, and a token for the quote."""

import json
import re
import reprlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from mlx_engine.chat.formats.calling import Arguments, Calling, Declarations, Sign, fully_described
from mlx_engine.chat.messages import Message
from mlx_engine.chat.repairs import merged
from mlx_engine.chat.tools import Tool
from mlx_engine.errors import GrammarError, InvalidRequestError
from mlx_engine.grammar.lark import BARE_KEY_END

if TYPE_CHECKING:
    from mlx_engine.chat.reply_grammar import GrammarWriter
    from mlx_engine.grammar.schema.rules import Rules

_QUOTE = '<|"|>'
_KEY_END = re.compile(BARE_KEY_END)
_SPLIT_NUMBER = re.compile(r"[0-9],[0-9.]+[,}]")  # its second part would become the start of a free key
_SHOWN = {"type", "description", "properties", "required", "items", "enum"}
_HARMLESS = {"title", "$schema", "additionalProperties"}
_HIDDEN_NAMES = {"description", "type", "properties", "required", "nullable"}


class Gemma(Calling):
    opening, head, closing, other_markers = "<|tool_call>", "call:NAME", "<tool_call|>", (_QUOTE,)

    def is_in(self, template: str, controls: Collection[str]) -> bool:
        return self.opening in template and all(each in controls for each in (self.opening, self.closing, _QUOTE))

    def adapted(self, messages: list[Message], tools: Declarations) -> tuple[list[Message], Declarations]:
        """Works around what the template would drop or misplace."""
        functions = (tool["function"] for tool in tools)
        shown = (each if _is_shown_whole(each["parameters"]) else fully_described(each) for each in functions)
        return _adapted(messages), [{"type": "function", "function": each} for each in shown]

    def rules(self, writer: "GrammarWriter") -> "Rules":
        from mlx_engine.grammar.schema.rules import Rules  # slow to import

        return Rules("argument", keeps_order=False, quote=writer.marker(_QUOTE))

    def reader(self, tool: Tool, sign: Sign) -> Arguments:
        return _Arguments(sign(_QUOTE), sign(self.closing))


class _Arguments:
    """A string is passed on as it comes. What lies between two strings waits, since a key's end must be seen."""

    def __init__(self, quote: str, closing: str) -> None:
        self._quote, self._closing = quote, closing
        self._bare: str | None = ""  # None within a string
        self._opened: list[str] = []

    def push(self, text: str) -> tuple[str, str | None]:
        text, closing, after = text.partition(self._closing)
        written = ""
        for index, part in enumerate(text.split(self._quote)):
            if index:
                written += self._with_quoted_keys(self._bare or "") + '"'
                self._bare = "" if self._bare is None else None
            if self._bare is None:
                written += json.dumps(part, ensure_ascii=False)[1:-1]
            else:
                self._bare += part
        return (written + self._with_quoted_keys(self._bare or ""), closing + after) if closing else (written, None)

    def _with_quoted_keys(self, bare: str) -> str:
        written, place = [], 0
        while place < len(bare):
            written.append(char := bare[place])
            place += 1
            self._opened = (
                [*self._opened, char] if char in "{[" else self._opened[:-1] if char in "}]" else self._opened
            )
            is_at_key = char in "{," and self._opened[-1] == "{" and bare[place : place + 1] not in ("", "}")
            if is_at_key and (end := _KEY_END.search(bare, place)):
                if _SPLIT_NUMBER.match(bare, place - 2, end.start()):
                    raise GrammarError("The model wrote a number with a comma in it. Ask for it in digits alone.")
                written.append(json.dumps(bare[place : end.start()], ensure_ascii=False))
                place = end.start()
        return "".join(written)


class _Null:
    """The template would write Python's None."""

    def __str__(self) -> str:
        return "null"


def _adapted(messages: list[Message]) -> list[Message]:
    messages = merged(messages, ("assistant",))  # it would close the turn after the first, and not open another
    last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    adapted: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool" and not (
            adapted and (adapted[-1]["role"] == "tool" or "tool_calls" in adapted[-1])
        ):
            raise InvalidRequestError(
                f"The tool's result {reprlib.repr(message['content'])} has no call just before it."
            )
        adapted.append(_with_calls(message, index > last_question) if "tool_calls" in message else message)
    return adapted


def _with_calls(message: Message, is_turn_open: bool) -> Message:
    adapted = {**message, "content": message["content"].strip()}
    adapted["tool_calls"] = [
        {**call, "function": {**call["function"], "arguments": _with_nulls(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    if is_turn_open and adapted["content"]:
        # It would write the text after the results and close the turn. A thought comes before the call.
        adapted["reasoning_content"] = "\n".join(filter(None, (message.get("reasoning_content"), adapted["content"])))
        adapted["content"] = ""
    return adapted


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    return list(map(_with_nulls, value)) if isinstance(value, list) else _Null() if value is None else value


def _is_shown_whole(schema: Any) -> bool:
    if not isinstance(schema, dict) or not isinstance(schema.get("type"), str) or schema.keys() - _SHOWN - _HARMLESS:
        return False
    properties = schema.get("properties", {})
    if (
        not isinstance(properties, dict)
        or properties.keys() & _HIDDEN_NAMES
        or ("enum" in schema and schema["type"] != "string")
    ):
        return False
    return all(map(_is_shown_whole, [*properties.values(), *([schema["items"]] if "items" in schema else [])]))
