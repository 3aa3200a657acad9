"""The bodies of /v1/messages and its count_tokens, and the Engine calls that they stand for."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from pydantic import Field

from mlx_engine.engine import Engine
from mlx_engine.server import protocol
from mlx_engine.server.blocks import unpacked
from mlx_engine.server.messages.events import MessageEvents
from mlx_engine.server.protocol import Body, Context, Items, Json, Queued, Start, read, refusal

# Claude Code's first line of the system prompt. It is no text for the model, and would spoil every cached prefix.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int = 0  # a hint
    display: str = "summarized"


class Format(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class CountRequest(Body):
    model: str = ""
    messages: Items[dict[str, Any]]
    system: str | Items[dict[str, Any]] = ""
    tools: Items[dict[str, Any]] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # its older place
    context_management: dict[str, Any] = {}  # nothing is cleared, and the reply lists no edits
    # These change no output.
    cache_control: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    service_tier: str = ""
    inference_geo: str = ""
    speed: str = ""

    def conversation(self, context: Context) -> Json:
        """As arguments of `Engine.chat`."""
        system = self.system
        if isinstance(system, list):
            parts = (_part(each, "system") for each in system)
            system = [part | {"text": _BILLING.sub("", part["text"])} if "text" in part else part for part in parts]
            system = [part for part in system if part.get("text", True)]
        else:
            system = _BILLING.sub("", system)
        context.left_out += ["context_management"] * bool(self.context_management.get("edits"))
        messages: list[Json] = [{"role": "system", "content": system}] * bool(system)
        for index, message in enumerate(self.messages):
            messages += _as_messages(message, f"messages.{index}")
        own = [tool for tool in self.tools if tool.get("type") in (None, "custom")]
        hosted = [str(tool["type"])[:80] for tool in self.tools if tool.get("type") not in (None, "custom")]
        protocol.leave_out_hosted(context, hosted, is_unasked=context.is_from_agent and bool(own))
        choices = {"any": "required", "tool": {"type": "function", "function": {"name": self.tool_choice.name}}}
        return {
            "messages": messages,
            "tools": list(map(_as_function, own)),
            "tool_choice": choices.get(self.tool_choice.type, self.tool_choice.type),
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        }

    def reasoning(self, engine: Engine, defaults: Mapping[str, Any], continues: bool) -> Json:
        """In this API a model thinks only when it is asked to."""
        thinks = self.thinking.type != "disabled" if self.thinking else bool(defaults.get("thinking"))
        return protocol.reasoning(engine, defaults, thinks, self.output_config.effort, continues)

    def tokens(self, engine: Engine, defaults: Mapping[str, Any], context: Context) -> int:
        asked = self.conversation(context)
        return len(engine.encode_chat(**asked, **self.reasoning(engine, defaults, asked["continue_final_message"])))


class MessagesRequest(CountRequest, Queued):
    max_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Items[str] | None = None

    def call(self, context: Context) -> "MessagesCall":
        return MessagesCall(self, context)


class MessagesCall(MessageEvents):
    def __init__(self, body: MessagesRequest, context: Context) -> None:
        super().__init__(context.model, body.max_tokens, not (body.thinking and body.thinking.display == "omitted"))
        self._body, self._conversation = body, body.conversation(context)

    def starts(self, engine: Engine, defaults: Mapping[str, Any]) -> list[Start]:
        body, asked = self._body, self._conversation
        options = protocol.sampling({**vars(body), "stop": body.stop_sequences}, defaults)
        options |= body.reasoning(engine, defaults, asked["continue_final_message"])
        options["parallel_tool_calls"] = not body.tool_choice.disable_parallel_tool_use
        if form := body.output_config.format or body.output_format:
            options["schema"] = form.schema_
        return [partial(engine.chat, **asked, **options)]


def _as_messages(message: Json, where: str) -> list[Json]:
    """The results of tools come inside a user's message."""
    role, content = read(message, "role", str, where), message.get("content")
    if not isinstance(content, list):
        return [{"role": role, "content": content}]
    own: Json = {"role": role, "content": []}
    results = []
    for block in content:
        kind = read(block, "type", str, where)
        if kind == "tool_result":
            results.append(_as_result(block, where))
        elif kind == "tool_use":
            function = {"name": read(block, "name", str, where), "arguments": read(block, "input", dict, where)}
            own.setdefault("tool_calls", []).append({"id": read(block, "id", str, where), "function": function})
        elif kind == "thinking":
            thought = read(block, "thinking", str, where) or unpacked(block.get("signature"))
            own["reasoning_content"] = own.get("reasoning_content", "") + thought
        elif kind != "redacted_thinking":
            own["content"].append(_part(block, where))
    return results + [own] * (not results or any(value for key, value in own.items() if key != "role"))


def _as_result(block: Json, where: str) -> Json:
    content = block.get("content") or ""
    blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts = [{"type": "text", "text": "Error:"}] * bool(block.get("is_error")) + [_part(each, where) for each in blocks]
    return {"role": "tool", "tool_call_id": read(block, "tool_use_id", str, where), "content": parts}


def _part(block: Any, where: str) -> Json:
    kind = read(block, "type", str, where)
    if kind == "text":
        return {"type": "text", "text": read(block, "text", str, where)}
    source = read(block, "source", dict, where) if kind in ("image", "document") else {}
    if (kind, source.get("type")) == ("image", "base64"):
        return {"type": "image_url", "image_url": f"data:;base64,{read(source, 'data', str, where)}"}
    if (kind, source.get("type")) == ("document", "text"):
        texts = (block.get("title"), block.get("context"), read(source, "data", str, where))
        return {"type": "text", "text": "\n".join(str(text) for text in texts if text)}
    raise refusal(
        where, f"This {kind[:80]} block is not supported. Send text, or an image in base64. No URL is fetched."
    )


def _as_function(tool: Json) -> Json:
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        description = f"{description or ''}\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return protocol.as_tool(tool.get("name"), description, tool.get("input_schema"), tool.get("strict"))
