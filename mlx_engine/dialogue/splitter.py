"""Divides a reply, as it streams, into reasoning, answer and whole tool calls."""

import json
import secrets
from dataclasses import dataclass, field

from mlx_engine.chunks import ToolCall
from mlx_engine.dialogue import gemma_arguments
from mlx_engine.dialogue.formats import GEMMA, GEMMA_QUOTE, LLAMA, Dialect
from mlx_engine.dialogue.tools import Tool
from mlx_engine.text.stream import partial_start


@dataclass
class Pieces:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Splitter:
    """A marker token is passed as a lone surrogate, which decoded text never holds, so text cannot imitate it."""

    def __init__(
        self, dialect: Dialect, reasoning: str, has_tools: bool, has_schema: bool, unenforced: tuple[Tool, ...]
    ) -> None:
        self._dialect, self._seeks_calls, self._has_schema = dialect, has_tools, has_schema
        self._unenforced = {tool.name: tool for tool in unenforced}
        self._signs = {marker: chr(0xD800 + index) for index, marker in enumerate(sorted(dialect.tokens))}
        self._spelt = {ord(sign): marker for marker, sign in self._signs.items()}
        self._read = {"none": self._answer_start, "optional": self._start, "begun": self._label}[reasoning]
        self._held = ""
        self.has_calls = False

    def push(self, text: str, token: str = "", final: bool = False) -> Pieces:
        """Takes the text that `token` completed."""
        self._held += text.removesuffix(token) + self._signs[token] if token in self._signs else text
        pieces = Pieces()
        while self._read(pieces, final):
            pass
        pieces.reasoning, pieces.text = pieces.reasoning.translate(self._spelt), pieces.text.translate(self._spelt)
        return pieces

    # Each state takes what it can of the held text, and returns True if another state should go on.

    def _start(self, pieces: Pieces, final: bool) -> bool:
        assert self._dialect.thinking
        if not (self._held.strip() or final):
            return False
        _, opening, thought = self._held.partition(self._sign(self._dialect.thinking.opening))
        is_thinking = bool(opening) and self._held.lstrip().startswith(opening)
        self._held, self._read = (thought, self._label) if is_thinking else (self._held, self._answer_start)
        return True

    def _label(self, pieces: Pieces, final: bool) -> bool:
        assert self._dialect.thinking
        label = self._dialect.thinking.label + "\n"
        if label.startswith(self._held) and not final:
            return False
        self._skip(label)
        self._read = self._reasoning
        return True

    def _reasoning(self, pieces: Pieces, final: bool) -> bool:
        assert self._dialect.thinking
        before, closing, after = self._held.partition(self._sign(self._dialect.thinking.closing))
        pieces.reasoning += (thought := before.rstrip("\n"))
        self._held = after if closing else "" if final else before[len(thought) :]
        self._read = self._gap if closing else self._reasoning
        return bool(closing)

    def _gap(self, pieces: Pieces, final: bool) -> bool:
        assert self._dialect.thinking
        gap = self._dialect.thinking.gap
        if len(self._held) < len(gap) and gap.startswith(self._held) and not final:
            return False
        self._skip(gap)
        self._read = self._answer_start
        return True

    def _answer_start(self, pieces: Pieces, final: bool) -> bool:
        opening = self._sign(self._dialect.calling.opening)
        may_be_bare = self._seeks_calls and self._dialect.calling is LLAMA and not self._has_schema
        start = self._held.lstrip(" \t\n") if may_be_bare else self._held
        if not (start or final):
            return False
        self._read = self._call if may_be_bare and start.startswith("{") else self._answer
        if self._has_schema:  # then a call can come only at the very start
            self._seeks_calls &= start.startswith(opening[0])
        elif may_be_bare:
            self._seeks_calls = opening in self._signs.values()
        return True

    def _answer(self, pieces: Pieces, final: bool) -> bool:
        opening = self._sign(self._dialect.calling.opening)
        before, found, after = self._held.partition(opening) if self._seeks_calls else (self._held, "", "")
        if found:
            pieces.text += before.rstrip()
            self._held, self._read = after, self._call
            return True
        # White space is held too, since it belongs to no answer if a call follows.
        cut = len(before[: partial_start(before, opening)].rstrip()) if self._seeks_calls and not final else len(before)
        pieces.text += before[:cut]
        self._held = before[cut:]
        return False

    def _call(self, pieces: Pieces, final: bool) -> bool:
        calling = self._dialect.calling
        closing = self._sign(calling.closing)
        end = self._held.rfind(closing) if closing else len(self._held)
        if end < 0 or not self._held[:end].rstrip().endswith("}"):
            return False
        try:
            name, arguments = self._parse(self._held[:end])
        except json.JSONDecodeError:
            return False  # the marker was inside a string, or the braces are still open
        if tool := self._unenforced.get(name):
            tool.check_arguments(arguments)
        pieces.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, arguments))
        self.has_calls = True
        self._held, self._read = self._held[end + len(closing) :], self._between
        return True

    def _between(self, pieces: Pieces, final: bool) -> bool:
        _, found, after = self._held.partition(self._sign(self._dialect.calling.opening))
        if found:
            self._held, self._read = after, self._call
        return bool(found)

    def _parse(self, body: str) -> tuple[str, dict[str, object]]:
        if self._dialect.calling is GEMMA:
            name, _, rest = body.removeprefix("call:").partition("{")
            return name, json.loads(gemma_arguments.to_json("{" + rest, self._sign(GEMMA_QUOTE)))
        name, arguments = json.loads(body).values()
        return name, arguments

    def _sign(self, marker: str) -> str:
        return self._signs.get(marker, marker)

    def _skip(self, prefix: str) -> bool:
        found = self._held.startswith(prefix)
        self._held = self._held.removeprefix(prefix)
        return found
