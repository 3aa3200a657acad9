"""What one reply may hold, as a grammar and as a way of reading it."""

from dataclasses import dataclass
from typing import Self

from mlx_engine.chat.dialect import Dialect
from mlx_engine.chat.prompt import Reasoning, Rendered
from mlx_engine.chat.reply_grammar import reply_grammar
from mlx_engine.chat.splitter import ChannelSplitter, Splitter
from mlx_engine.chat.tools import Tool, Toolbox
from mlx_engine.errors import InvalidRequestError
from mlx_engine.grammar.grammar import Grammar


@dataclass(frozen=True, slots=True)
class ReplyForm:
    answer: Grammar | None = None  # the caller's constraint
    grammar: Grammar | None = None  # the same, or with reasoning and tool calls around it
    dialect: Dialect | None = None  # None for a reply that is only text
    reasoning: Reasoning = "none"
    tools: tuple[Tool, ...] = ()
    is_within_text: bool = False  # so even a first <think> is only its characters

    @classmethod
    def plain(cls, grammar: Grammar | None, is_within_text: bool = True) -> Self:
        return cls(grammar, grammar, is_within_text=is_within_text)

    @classmethod
    def of_turn(cls, dialect: Dialect, prompt: Rendered, toolbox: Toolbox, answer: Grammar | None) -> Self:
        reasoning = prompt.reasoning
        if dialect.calling.has_channels:
            if reasoning == "none":  # it continues an answer, and cannot leave that channel
                if toolbox.is_required:
                    raise InvalidRequestError("This model cannot call a tool in a message that it continues.")
                return cls.plain(answer)
            return cls(answer, reply_grammar(dialect, toolbox, answer, reasoning), dialect, reasoning, toolbox.callable)
        # Under a constraint, only a control token can tell the start of reasoning from that of an answer.
        may_open = reasoning == "optional" and dialect.thinking.opening in dialect.tokens
        if (answer or toolbox.is_required) and reasoning != "begun" and not may_open:
            reasoning = "none"
        if reasoning == "none" and not toolbox.callable:
            return cls.plain(answer, prompt.is_within_answer)
        grammar = reply_grammar(dialect, toolbox, answer, reasoning) if answer or toolbox.callable else None
        return cls(answer, grammar, dialect, reasoning, toolbox.callable, prompt.is_within_answer)

    @property
    def has_schemas(self) -> bool:
        return bool(self.tools or (self.answer and self.answer.schema))

    def splitter(self) -> Splitter | None:
        if self.dialect is None:
            return None
        kind = ChannelSplitter if self.dialect.calling.has_channels else Splitter
        return kind(self.dialect, self.reasoning, self.tools, self.answer is not None)
