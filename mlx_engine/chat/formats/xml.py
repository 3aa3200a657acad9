"""Qwen 3.5's and Qwen3-Coder's: a tag for each argument. A string stands as it is, and any other value is JSON."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

import regex

from mlx_engine.chat.formats.calling import Arguments, Calling, Sign
from mlx_engine.chat.tools import Tool

if TYPE_CHECKING:
    from mlx_engine.chat.reply_grammar import GrammarWriter
    from mlx_engine.grammar.schema.rules import Rules

_KEY = re.compile("([^\n]*)>\n")


class Xml(Calling):
    opening, closing, between = "<tool_call>", "</tool_call>", "\n"
    head, tail = "\n<function=NAME>", ">\n"
    is_quotable = True

    def is_in(self, template: str, controls: Collection[str]) -> bool:
        return self.opening in template and "<function=" in template and "<parameter=" in template

    def rules(self, writer: "GrammarWriter") -> "Rules":
        from mlx_engine.grammar.schema.parameters import ParameterRules  # slow to import

        return ParameterRules("argument")

    def head_pattern(self, names: list[str], sign: Sign) -> str:
        return r"<function=([\w.-]+)>\s*<(?:parameter=|/function)"

    def reader(self, tool: Tool, sign: Sign) -> Arguments:
        return _Parameters(tool)


class _Parameters:
    def __init__(self, tool: Tool) -> None:
        from mlx_engine.grammar.schema import parameters  # slow to import

        self._notation, self._root = parameters, tool.schema.root
        self._end = regex.compile(r"\n?" + parameters.END)
        self._held, self._before_key = "", "{"
        self._key: str | None = None
        self._is_text = False  # for certain, so that it can be passed on as it comes

    def push(self, text: str) -> tuple[str, str | None]:
        self._held += text
        written = ""
        while True:
            if self._key is None:
                if self._held.startswith(">"):
                    return written + self._before_key.strip(", ") + "}", self._held
                if not (found := _KEY.match(self._held)):
                    return written, None
                self._key, self._held = found[1], self._held[found.end() :]
                self._is_text = self._notation.is_always_text(self._root, self._key)
                written += f"{self._before_key}{_json(self._key)}: " + '"' * self._is_text
            end = self._end.search(self._held, partial=True)
            value = self._held[: end.start()] if end else self._held
            if not end or end.partial:
                cut = len(value) * self._is_text
                self._held = self._held[cut:]
                return written + _json(value[:cut])[1:-1], None
            written += _json(value)[1:] if self._is_text else self._notation.as_json(self._root, self._key, value)
            self._key, self._held, self._before_key = None, self._held[end.end() :], ", "


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
