"""Divides a reply, as it streams, into reasoning, answer and tool calls."""

import re
import secrets
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import regex

from mlx_engine.chat.dialect import Dialect
from mlx_engine.chat.formats import harmony
from mlx_engine.chat.formats.calling import BLANK, PROSE
from mlx_engine.chat.prompt import Reasoning
from mlx_engine.chat.tools import Tool
from mlx_engine.errors import EngineError
from mlx_engine.response.chunks import ToolCall, ToolCallDelta
from mlx_engine.text.stream import Beginnings

if TYPE_CHECKING:
    from mlx_engine.grammar.schema.reader import Reader


@dataclass
class Pieces:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    deltas: list[ToolCallDelta] = field(default_factory=list)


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
        self._call_id, self._name, self._written = "", "", list[str]()  # of the call that is being written
        self._arguments: Reader | None = None
        self.has_calls = False
        self.is_cut_short = False  # set before the final push, if so

    @property
    def arguments(self) -> "Reader | None":
        """The reader of a call's arguments, while those are being written."""
        return self._arguments if self._read == self._call_arguments else None

    @property
    def is_at_answer(self) -> bool:
        """Whether the next text may be the answer's, with none before it held back."""
        return not self._held and self._read in (self._start, self._answer_start, self._answer)

    @property
    def is_reasoning(self) -> bool:
        return self._read in (self._label, self._reasoning)

    def sign_of(self, token: str) -> str | None:
        return self._signs.get(token)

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
        if self._seeks_calls and (head := self._calling.bare_head(list(self._tools))):
            if found := regex.match(head, self._held, partial=True):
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
        if found and self._calling.is_quotable:  # the grammar allows prose only where the opening is quoted
            prose = regex.match(PROSE, after, partial=not final)
            if prose and prose.partial:
                return False
            if prose or not (after or self.is_cut_short):
                pieces.text, self._held = pieces.text + before + found, after
                return True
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
        if not (found := re.search(self._calling.head_pattern(list(self._tools), self._sign), self._held)):
            return False
        self._call_id, self._name, self._written = f"call_{secrets.token_hex(12)}", found[1], []
        self._arguments = self._calling.reader(self._tools[self._name], self._sign)
        self._held, self._read = self._held[found.end() :], self._call_arguments
        return True

    def _call_arguments(self, pieces: Pieces, final: bool) -> bool:
        assert self._arguments
        piece, after = self._arguments.push(self._held)
        if piece or not self._written:
            pieces.deltas.append(ToolCallDelta(self._call_id, self._name, piece))
            self._written.append(piece)
        self._held, self._read = after or "", self._call_arguments if after is None else self._call_end
        return after is not None

    def _call_end(self, pieces: Pieces, final: bool) -> bool:
        if (last := self._sign(self._calling.closing) or self._calling.tail) not in self._held:
            return False
        schema, text = self._tools[self._name].schema, "".join(self._written)
        value = schema.value(text, f"The model's call to {self._name}", "the tool")
        pieces.calls.append(ToolCall(self._call_id, self._name, value))
        self._held, self._read, self.has_calls = self._held[self._held.index(last) + len(last) :], self._call, True
        return True

    def _sign(self, marker: str) -> str:
        return self._signs.get(marker, marker)


class ChannelSplitter(Splitter):
    """For a reply that is a run of messages, each under a header."""

    _begun: frozenset[bool] = frozenset()  # of reasoning and the answer

    @property
    def is_at_answer(self) -> bool:
        return self._read == self._message and not self._is_thought

    def _start(self, pieces: Pieces, final: bool) -> bool:
        header, found, body = self._held.partition(self._sign(harmony.MESSAGE))
        if found and " to=" in header:
            self._read = self._call
        elif found:
            self._is_thought, self._read = "analysis" in header, self._message
            self._held = "\n\n" * (self._is_thought in self._begun) + body
            self._begun |= {self._is_thought}
        return bool(found)

    def _message(self, pieces: Pieces, final: bool) -> bool:
        body, end, self._held = self._held.partition(self._sign(harmony.END))
        pieces.reasoning += body * self._is_thought
        pieces.text += body * (not self._is_thought)
        self._read = self._start if end else self._message
        return bool(end)
