"""Divides a reply, as it streams, into reasoning, answer and whole tool calls."""

import json
import re
import secrets
from dataclasses import dataclass, field

import regex

from mlx_engine.chat.formats import BLANK, GEMMA, GEMMA_QUOTE, LLAMA, Dialect, bare_call_head
from mlx_engine.chat.prompt import Reasoning
from mlx_engine.chat.tools import Tool
from mlx_engine.errors import EngineError
from mlx_engine.grammar.lark import BARE_KEY_END
from mlx_engine.response.chunks import ToolCall
from mlx_engine.text.stream import Beginnings

_KEY_END = re.compile(BARE_KEY_END)


@dataclass
class Pieces:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Splitter:
    """A marker token is passed as a lone surrogate, which decoded text never holds, so text cannot imitate it."""

    def __init__(self, dialect: Dialect, reasoning: Reasoning, tools: tuple[Tool, ...], has_schema: bool) -> None:
        self._thinking, self._calling = dialect.thinking, dialect.calling
        self._tools = {tool.name: tool for tool in tools}
        self._seeks_calls, self._has_schema, self._may_think = bool(tools), has_schema, reasoning != "off"
        self._signs = {marker: chr(0xD800 + index) for index, marker in enumerate(sorted(dialect.tokens))}
        self._spelt = {ord(sign): marker for marker, sign in self._signs.items()}
        self._read = {"none": self._answer_start, "begun": self._label}.get(reasoning, self._start)
        self._held, self._is_thinker = "", dialect.can_think
        self.has_calls = False
        self.is_cut_short = False  # set before the final push, if so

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
        found = regex.match(BLANK + regex.escape(self._sign(self._thinking.opening)), self._held, partial=not final)
        if found and found.partial:
            return False
        if found and not (self._is_thinker or self._held[found.end() :].startswith("\n")):
            # From a model that is not known to think, a tag that never closes is only text.
            is_closed = self._thinking.closing in self._held
            if not (is_closed or final):
                return False
            found = found if is_closed else None
        if found and not self._may_think:
            raise EngineError("The model began to think although thinking is off. Leave it on, or ask again.")
        self._held, self._read = (self._held[found.end() :], self._label) if found else (self._held, self._answer_start)
        return True

    def _label(self, pieces: Pieces, final: bool) -> bool:
        label = self._thinking.label + "\n"
        if label.startswith(self._held) and not final:
            return False
        self._held, self._read = self._held.removeprefix(label), self._reasoning
        return True

    def _reasoning(self, pieces: Pieces, final: bool) -> bool:
        marker = self._sign(self._thinking.closing)
        before, closing, after = self._held.partition(marker)
        thought = (before if closing or final else before[: Beginnings([marker]).find(before)]).rstrip("\n")
        pieces.reasoning += thought
        self._held = after if closing else "" if final else before[len(thought) :]
        self._read = self._gap if closing else self._reasoning
        return bool(closing)

    def _gap(self, pieces: Pieces, final: bool) -> bool:
        gap = self._thinking.gap
        if len(self._held) < len(gap) and gap.startswith(self._held) and not final:
            return False
        self._held, self._read = self._held.removeprefix(gap), self._answer_start
        return True

    def _answer_start(self, pieces: Pieces, final: bool) -> bool:
        opening = self._sign(self._calling.opening)
        if self._seeks_calls and self._calling is LLAMA:
            if found := regex.match(bare_call_head(list(self._tools)), self._held, partial=True):
                if not found.partial or (self.is_cut_short and found[1]):
                    self._read = self._call
                    return True
                if not final:
                    return False
            self._seeks_calls = opening in self._signs.values()
        if self._has_schema and self._seeks_calls:  # then a call can come only at the very start
            if opening.startswith(self._held) and self._held != opening and not final:
                return False
            self._seeks_calls = self._held.startswith(opening)
        self._read = self._answer
        return True

    def _answer(self, pieces: Pieces, final: bool) -> bool:
        opening = self._sign(self._calling.opening)
        before, found, after = self._held.partition(opening) if self._seeks_calls else (self._held, "", "")
        if found:
            pieces.text += before.rstrip()
            self._held, self._read = after, self._call
            return True
        # White space is held too, since it belongs to no answer if a call follows.
        is_open = self._seeks_calls and not final
        cut = len(before[: Beginnings([opening]).find(before)].rstrip()) if is_open else len(before)
        pieces.text += before[:cut]
        self._held = before[cut:]
        return False

    def _call(self, pieces: Pieces, final: bool) -> bool:
        """The grammar has held the call to its form, so only its name and arguments need finding."""
        calling = self._calling
        if calling is LLAMA:
            head = bare_call_head(list(self._tools))
        else:
            head = re.escape(calling.head + self._sign(calling.divider)).replace("NAME", r"([\w.-]+)")
        if not (found := re.search(head + " ?(?={)", self._held)):
            return False
        last = self._sign(calling.closing) or calling.tail
        if not (read := self._arguments(self._held[found.end() :], last)) or last not in read[1]:
            return False
        name, (arguments, after) = found[1], read
        value = self._tools[name].schema.value(arguments, f"The model's call to {name}", "the tool")
        pieces.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, value))
        self.has_calls = True
        self._held = after[after.index(last) + len(last) :]
        return True

    def _arguments(self, text: str, last: str) -> tuple[str, str] | None:
        """The arguments with which `text` starts, as JSON, and the text after them."""
        if self._calling is GEMMA:
            arguments, closing, after = text.partition(last)
            return (_gemma_to_json(arguments, self._sign(GEMMA_QUOTE)), closing + after) if closing else None
        try:
            end = json.JSONDecoder().raw_decode(text)[1]
        except json.JSONDecodeError:
            return None  # they are not finished
        return text[:end], text[end:]

    def _sign(self, marker: str) -> str:
        return self._signs.get(marker, marker)


def _gemma_to_json(text: str, quote: str) -> str:
    """Gemma 4 writes {city:<|"|>Oslo<|"|>,days:2}: JSON with bare keys, and a token for the quote."""
    written: list[str] = []
    opened: list[str] = []
    for index, part in enumerate(text.split(quote)):
        place = len(part) * (index % 2)
        written += [json.dumps(part)] * (index % 2)
        while place < len(part):
            written.append(char := part[place])
            place += 1
            opened = [*opened, char] if char in "{[" else opened[:-1] if char in "}]" else opened
            is_at_key = char in "{," and opened[-1] == "{" and part[place : place + 1] not in ("", "}")
            if is_at_key and (end := _KEY_END.search(part, place)):
                written.append(json.dumps(part[place : end.start()]))
                place = end.start()
    return "".join(written)
