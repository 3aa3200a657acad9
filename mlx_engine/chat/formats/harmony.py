"""gpt-oss's. A reply is a run of messages, and each one's header names a channel: reasoning, a call or the answer."""

import re
from collections.abc import Collection
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from mlx_engine.chat.formats.calling import Calling, Declarations, Sign, fully_described
from mlx_engine.chat.messages import Message
from mlx_engine.chat.tools import Toolbox
from mlx_engine.grammar.lark import TEXT, literal

if TYPE_CHECKING:
    from mlx_engine.chat.reply_grammar import GrammarWriter

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "title", "$schema"}


class Harmony(Calling):
    opening, head, other_markers = CHANNEL, " to=functions.NAME", (START, CONSTRAIN, MESSAGE, END)
    has_channels = True

    def is_in(self, template: str, controls: Collection[str]) -> bool:
        return CHANNEL in template and all(marker in controls for marker in (CHANNEL, *self.other_markers))

    def shown(self, exchange: list[Message]) -> list[Message]:
        """The template takes one call a message, names each result after the last call, and drops text beside one."""
        message, *results = exchange
        if "tool_calls" not in message:
            return exchange
        shown: list[Message] = [{"role": "assistant", "content": message["content"]}] * bool(message["content"])
        thought = {"thinking": message["reasoning_content"]} if "reasoning_content" in message else {}
        for call, result in zip_longest(message["tool_calls"], results):
            shown += [{"role": "assistant", "content": "", "tool_calls": [call], **thought}] if call else []
            shown, thought = shown + [result] * bool(result), {}
        return shown

    def adapted(self, messages: list[Message], tools: Declarations) -> tuple[list[Message], Declarations]:
        return messages, [{**tool, "function": _shown(tool["function"])} for tool in tools]

    def reply(self, writer: "GrammarWriter", toolbox: Toolbox, has_answer: bool, may_think: bool) -> str:
        start, channel, constrain, message, end = map(writer.marker, (START, CHANNEL, CONSTRAIN, MESSAGE, END))
        kind, aside = f'(" "? {constrain} "json" | " json")?', f'{message} {TEXT} {end} {start} "assistant"'
        endings = []
        if not toolbox.is_required:
            endings.append(f'{channel} "final" {kind} {message} {"answer" if has_answer else TEXT}')
        if toolbox.callable:
            named = f'{channel} ("commentary" | "analysis")'
            calls = (
                f"({named} {literal(to)} | {literal(to)} {named}) {kind} {message} {rule}"
                for name, rule in writer.arguments(toolbox).items()
                for to in [self.head.replace("NAME", name)]
            )
            endings += calls
        # Commentary is text of the reply, which a schema would bind.
        asides = ['"analysis"'] * may_think + ['"commentary"'] * bool(toolbox.callable and not has_answer)
        return f"({channel} ({' | '.join(asides)}) {aside})* " * bool(asides) + f"({' | '.join(endings)})"

    def head_pattern(self, names: list[str], sign: Sign) -> str:
        return r" to=functions\.([\w.-]+)[^{]*" + re.escape(sign(MESSAGE))


def _shown(function: dict[str, Any]) -> dict[str, Any]:
    """The template writes a schema as a TypeScript type. It drops all but the simplest, and trips on defaults."""
    parameters = function["parameters"]
    listed = parameters.get("properties", {})
    simple = {name: schema for name, schema in listed.items() if _is_simple(schema)}
    if simple == listed and parameters.keys() <= _PLAIN_KEYWORDS:
        return function
    outline = {
        "properties": {name: simple.get(name, {}) for name in listed},
        "required": parameters.get("required", []),
    }
    return fully_described(function) | {"parameters": outline}


def _is_simple(schema: Any) -> bool:
    if not isinstance(schema, dict) or schema.get("type") not in ("string", "number", "integer", "boolean"):
        return False
    is_text = schema["type"] == "string" and isinstance(schema.get("default", ""), str)
    return schema.keys() <= {"type", "description", "title", "default", *["enum"] * is_text}
