"""How each family marks its reasoning and its tool calls."""

import json
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from mlx_engine.dialogue import gemma_prompt
from mlx_engine.text.messages import Message
from mlx_engine.text.tokenizer import Tokenizer

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True)
class Thinking:
    """A reply may start: opening, label, reasoning, closing, gap."""

    opening: str
    label: str
    closing: str
    gap: str


@dataclass(frozen=True)
class Calling:
    """A call is: opening, `head` with the name, the arguments, `tail`, closing. Llama's has no markers."""

    opening: str
    head: str
    tail: str
    closing: str
    between: str | None  # None where a reply holds one call at most


TAGGED = Calling("<tool_call>", '\n{"name": "NAME", "arguments": ', "}\n", "</tool_call>", "\n")
GEMMA = Calling("<|tool_call>", "call:NAME", "", "<tool_call|>", "")
LLAMA = Calling("<|python_tag|>", '{"name": "NAME", "parameters": ', "}", "", None)
_THINKING = (Thinking("<think>", "", "</think>", "\n\n"), Thinking("<|channel>", "thought", "<channel|>", ""))

_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, write this, with its arguments as a JSON object:
<tool_call>
{{"name": "the_tool", "arguments": {{"an_argument": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking | None
    can_switch_thinking: bool
    calling: Calling
    is_native: bool  # whether the template knows of tools; if not, the prompt describes them
    tokens: frozenset[str]  # the markers that are control tokens, not text

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        source, controls = tokenizer.chat_template_source, tokenizer.vocabulary.controls
        thinking = next(
            (t for t in _THINKING if t.closing in source and {t.opening, t.closing} <= controls.keys()), None
        )
        native = None
        if GEMMA.opening in source and {GEMMA.opening, GEMMA.closing, GEMMA_QUOTE} <= controls.keys():
            native = GEMMA
        elif TAGGED.opening in source and "tools" in source and '"arguments"' in source:
            native = TAGGED
        elif "ipython" in source and '"parameters"' in source:
            native = LLAMA
        calling = native or TAGGED
        markers = {
            calling.opening,
            calling.closing,
            GEMMA_QUOTE,
            *((thinking.opening, thinking.closing) if thinking else ()),
        }
        return cls(
            thinking, "enable_thinking" in source, calling, native is not None, frozenset(markers & controls.keys())
        )

    def present(self, messages: list[Message], tools: list[dict[str, Any]]) -> tuple[list[Message], dict[str, Any]]:
        """The messages, and the template's variables, that show the model its tools and their use so far."""
        messages = _results_in_call_order(messages)
        if not self.is_native:
            return _described(messages, tools), {}
        if self.calling is GEMMA:
            messages, tools = gemma_prompt.adapt(messages, tools)
        elif self.calling is LLAMA:
            messages = [part for message in messages for part in _one_call_each(message)]
        return messages, {"tools": tools or None}


def _results_in_call_order(messages: list[Message]) -> list[Message]:
    """No template shows the ids, so a model pairs results with calls by their order."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        ids = [call["id"] for call in ordered[-1].get("tool_calls", ())] if ordered and is_result else []
        places = {str(call_id): place for place, call_id in enumerate(ids)}
        ordered += sorted(run, key=lambda message: places.get(message.get("tool_call_id", ""), len(places)))
    return ordered


def _one_call_each(message: Message) -> list[Message]:
    """Llama's template takes one call a message, and would drop any text beside it."""
    if "tool_calls" not in message:
        return [message]
    said = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
    return said + [{**message, "content": "", "tool_calls": [call]} for call in message["tool_calls"]]


def _described(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        role, parts = message["role"], [message["content"]]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], _json(call["function"]["arguments"])
            parts.append(TAGGED.opening + TAGGED.head.replace("NAME", name) + arguments + TAGGED.tail + TAGGED.closing)
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        if follows_result and role == "user":  # such templates need the roles to alternate
            parts.insert(0, plain.pop()["content"])
        follows_result = message["role"] == "tool"
        reasoning = {key: value for key, value in message.items() if key == "reasoning_content"}
        plain.append({"role": role, "content": "\n".join(filter(None, parts)), **reasoning})
    if tools:
        instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*own, instructions])})
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
