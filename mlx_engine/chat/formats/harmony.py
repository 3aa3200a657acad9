"""gpt-oss's. A reply is a run of messages, and each one's header names a channel: reasoning, a call or the answer."""

import re
from collections.abc import Collection
from itertools import zip_longest
from typing import TYPE_CHECKING

from mlx_engine.chat.formats.calling import Calling, Sign
from mlx_engine.chat.messages import Message
from mlx_engine.chat.tools import Toolbox
from mlx_engine.grammar.lark import TEXT, literal

if TYPE_CHECKING:
    from mlx_engine.chat.reply_grammar import Writer

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"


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

    def reply(self, writer: "Writer", toolbox: Toolbox, has_answer: bool, may_think: bool) -> str:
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
            # What it says before a call is text of the reply, which a schema would bind.
            lead = "" if has_answer else f'({channel} "commentary" {aside})?'
            endings.append(f"{lead} ({' | '.join(calls)})")
        return f'({channel} "analysis" {aside})* ' * may_think + f"({' | '.join(endings)})"

    def head_pattern(self, names: list[str], sign: Sign) -> str:
        return r" to=functions\.([\w.-]+)[^{]*" + re.escape(sign(MESSAGE))
