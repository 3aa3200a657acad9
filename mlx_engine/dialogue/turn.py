"""Prepares one assistant turn: its prompt, its constraint, and how its reply is to be read."""

from dataclasses import dataclass
from typing import Any, Self

from mlx_engine.dialogue.formats import Dialect
from mlx_engine.dialogue.reply_grammar import reply_grammar
from mlx_engine.dialogue.splitter import Splitter
from mlx_engine.dialogue.tools import Tool, Toolbox
from mlx_engine.errors import InvalidRequestError
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.request import Prompt
from mlx_engine.text.messages import Message
from mlx_engine.text.tokenizer import Tokenizer

_PROMPT_TAIL = 4  # tokens within which a generation prompt opens or closes the reasoning


@dataclass(frozen=True, slots=True)
class ReplyForm:
    answer: Grammar | None = None  # the caller's constraint
    grammar: Grammar | None = None  # the same, or with reasoning and tool calls around it
    dialect: Dialect | None = None  # None for a reply that is only text
    reasoning: str = "none"
    has_tools: bool = False
    unenforced: tuple[Tool, ...] = ()

    @classmethod
    def plain(cls, grammar: Grammar | None) -> Self:
        return cls(grammar, grammar)

    def splitter(self) -> Splitter | None:
        if self.dialect is None:
            return None
        return Splitter(self.dialect, self.reasoning, self.has_tools, self.answer is not None, self.unenforced)


def prepare_turn(
    tokenizer: Tokenizer,
    messages: list[Message],
    toolbox: Toolbox,
    thinking: bool | None,
    answer: Grammar | None,
    find_branches: bool,
) -> tuple[Prompt, ReplyForm]:
    dialect = Dialect.of(tokenizer)
    for tool in toolbox.shown:
        tool.check_schema()
    messages, variables = dialect.present(messages, [tool.declaration for tool in toolbox.shown])
    prompt = tokenizer.chat_prompt(messages, variables | _thinking_switch(dialect, thinking), find_branches)
    reasoning = "none"
    if markers := dialect.thinking:
        tail = [tokenizer.id_to_token(token) for token in prompt.ids[-_PROMPT_TAIL:]]
        reasoning = "none" if markers.closing in tail else "begun" if markers.opening in tail else "optional"
    if reasoning == "none" and not toolbox.callable:
        return prompt, ReplyForm.plain(answer)
    if not (answer or toolbox.callable):
        return prompt, ReplyForm(dialect=dialect, reasoning=reasoning)
    grammar, names = reply_grammar(dialect, toolbox, answer, reasoning)
    unenforced = tuple(tool for tool in toolbox.callable if tool.name in names)
    return prompt, ReplyForm(answer, grammar, dialect, reasoning, bool(toolbox.callable), unenforced)


def _thinking_switch(dialect: Dialect, thinking: bool | None) -> dict[str, Any]:
    if not isinstance(thinking, bool | None):
        raise InvalidRequestError(f"thinking must be True or False, not {thinking!r}.")
    if thinking is not None and dialect.can_switch_thinking:
        return {"enable_thinking": thinking}
    if thinking not in (None, dialect.thinking is not None):
        raise InvalidRequestError(f"This model's template cannot switch thinking {'on' if thinking else 'off'}.")
    return {}
