"""Calls after [TOOL_CALLS]: Mistral's list of objects, and Ministral's name and arguments."""

import hashlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from mlx_engine.chat.formats.calling import Calling
from mlx_engine.chat.messages import Message
from mlx_engine.chat.tools import Toolbox

if TYPE_CHECKING:
    from mlx_engine.chat.reply_grammar import GrammarWriter


class Mistral(Calling):
    opening, head, tail = "[TOOL_CALLS]", '{"name": "NAME", "arguments": ', "}"

    def is_in(self, template: str, controls: Collection[str]) -> bool:
        return self.opening in template and "[AVAILABLE_TOOLS]" in template and "[CALL_ID]" not in template

    def shown(self, exchange: list[Message]) -> list[Message]:
        shortened = [dict(message) for message in exchange]
        for message in shortened:
            if "tool_calls" in message:
                message["tool_calls"] = [{**call, "id": _short(call["id"])} for call in message["tool_calls"]]
            elif message["role"] == "tool":
                message["tool_call_id"] = _short(message.get("tool_call_id"))
        return shortened

    def calls(self, writer: "GrammarWriter", call: str, is_parallel: bool) -> str:
        return rf"/ ?\[/ {call}" + f' (", " {call})*' * is_parallel + ' "]"'

    def call(self, writer: "GrammarWriter", toolbox: Toolbox, after_arguments: str = "") -> str:
        return super().call(writer, toolbox, r'/, "id": "[A-Za-z0-9]{1,32}"/?')


class Ministral(Calling):
    opening, head, divider = "[TOOL_CALLS]", "NAME", "[ARGS]"

    def is_in(self, template: str, controls: Collection[str]) -> bool:
        return Mistral().is_in(template, controls) and self.divider in template


def _short(call_id: Any) -> str:
    """Mistral's template takes only ids of nine letters and digits."""
    text = str(call_id)
    return text if len(text) == 9 and text.isalnum() else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]
