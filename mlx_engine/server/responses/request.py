"""The body of /v1/responses, and the Engine call that it stands for."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, Literal

from pydantic import Field

from mlx_engine.engine import Engine
from mlx_engine.errors import GrammarError
from mlx_engine.grammar.expansion import lark_excess
from mlx_engine.grammar.grammar import MAX_CHARACTERS, Grammar
from mlx_engine.grammar.lark import Lark
from mlx_engine.server import protocol
from mlx_engine.server.protocol import Body, Context, Items, Json, Queued, Start, read, refusal
from mlx_engine.server.responses.events import Offered, ResponseEvents
from mlx_engine.server.responses.items import as_messages, flat_name

_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_ECHOED = (
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "store",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
)


class Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class Text(Body):
    format: Format = Format.model_validate({"type": "text"})
    verbosity: str = ""


class Reasoning(Body):
    effort: protocol.Effort | None = None
    # The reasoning itself is always returned.
    summary: str = ""
    generate_summary: str = ""
    context: str = ""


class ResponsesRequest(Queued):
    input: str | Items[dict[str, Any]] = ""
    instructions: str = ""
    previous_response_id: str = ""
    store: bool = True
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    tools: Items[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    # These change no output. A conversation that is too long is an error, whatever `truncation` says.
    truncation: Literal["auto", "disabled"] = "disabled"
    max_tool_calls: int = 0
    stream_options: dict[str, Any] = {}
    user: str = ""
    metadata: dict[str, Any] = {}
    client_metadata: dict[str, Any] = {}
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: dict[str, Any] = {}

    def call(self, context: Context) -> "ResponsesCall":
        return ResponsesCall(self, context)


class ResponsesCall(ResponseEvents):
    def __init__(self, body: ResponsesRequest, context: Context) -> None:
        if "message.output_text.logprobs" in body.include:
            raise refusal("include", "Log-probabilities are given by /v1/chat/completions.")
        if (body.text.format.type == "json_schema") != (body.text.format.schema_ is not None):
            raise refusal("text.format", 'schema goes with the type "json_schema", and only with it.')
        items = _items(body, context)
        self._body, self._messages = body, as_messages(items)
        self._messages[:0] = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
        declared = list(_flattened(body.tools))
        own = [tool for tool in declared if tool.get("type") in ("function", "custom")]
        # Codex, by its name or by what only it sends. It offers a web search unasked.
        self.fails_in_stream = is_codex = context.is_from_agent or bool(body.client_metadata)
        is_unasked = bool(own) and (is_codex or any("external_web_access" in tool for tool in declared))
        hosted = [str(tool.get("type"))[:80] for tool in declared if tool.get("type") not in ("function", "custom")]
        protocol.leave_out_hosted(context, hosted, is_unasked)
        self._tools = list(map(_as_function, own))
        keep = partial(context.store.add, items, len(json.dumps(items))) if body.store else None
        super().__init__(_echo(body, context.model), {flat_name(t, "tools"): _offered(t) for t in own}, keep)
        self.packs_reasoning = "reasoning.encrypted_content" in body.include

    def starts(self, engine: Engine, defaults: Mapping[str, Any]) -> list[Start]:
        body, effort = self._body, self._body.reasoning.effort
        asked = {"max_tokens": body.max_output_tokens, "temperature": body.temperature, "top_p": body.top_p}
        options = protocol.sampling(asked, defaults) | protocol.reasoning(
            engine, defaults, protocol.thinks_at(effort), effort
        )
        options |= {
            "tools": self._tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }
        if isinstance(choice := body.tool_choice, dict):
            if choice.get("type") not in ("function", "custom"):
                raise refusal("tool_choice", f"{str(choice.get('type'))[:80]} is not supported. Name one function.")
            options["tool_choice"] = {"type": "function", "function": {"name": flat_name(choice, "tool_choice")}}
        if (form := body.text.format).type != "text":
            options["schema"] = {"type": "object"} if form.schema_ is None else form.schema_
        return [partial(engine.chat, self._messages, **options)]


def _items(body: ResponsesRequest, context: Context) -> list[Json]:
    earlier = (
        context.store.get(body.previous_response_id, "previous_response_id").items if body.previous_response_id else []
    )
    if isinstance(body.input, str):
        return earlier + [{"role": "user", "content": body.input}] * bool(body.input)
    is_reference = [item.get("type") == "item_reference" or item.keys() == {"id"} for item in body.input]
    pairs = zip(body.input, is_reference, strict=True)
    return earlier + [context.store.item(read(item, "id", str, "input")) if refers else item for item, refers in pairs]


def _flattened(tools: list[Json]) -> Iterator[Json]:
    for tool in tools:
        if tool.get("type") != "namespace":
            yield tool
            continue
        for inner in read(tool, "tools", list, "tools"):
            read(inner, "type", str, "tools")
            texts = (each.get("description") for each in (tool, inner))
            yield {
                **inner,
                "namespace": tool.get("name"),
                "description": "\n".join(str(text) for text in texts if text),
            }


def _as_function(tool: Json) -> Json:
    name, description = flat_name(tool, "tools"), tool.get("description")
    if tool["type"] == "function":
        return protocol.as_tool(name, description, tool.get("parameters"), tool.get("strict"))
    if grammar := _grammar_text(tool):
        description = f"{description or ''}\nThe input must match this grammar:\n{grammar[1]}".lstrip()
    return protocol.as_tool(name, description, _INPUT, None)


def _offered(tool: Json) -> Offered:
    grammar = _grammar_text(tool) if tool["type"] == "custom" else None
    return Offered(
        tool["name"], tool.get("namespace"), tool["type"] == "custom", _grammar(*grammar) if grammar else None
    )


def _grammar_text(tool: Json) -> tuple[str, str] | None:
    form = tool.get("format") or {"type": "text"}
    if read(form, "type", str, "tools") == "text":
        return None
    return read(form, "syntax", str, "tools"), read(form, "definition", str, "tools")


@lru_cache(maxsize=32)
def _grammar(syntax: str, definition: str) -> Grammar:
    if syntax not in ("regex", "lark") or len(definition) > MAX_CHARACTERS // 10:
        raise GrammarError(
            f"A custom tool's grammar must be lark or regex, of up to {MAX_CHARACTERS // 10:,} characters."
        )
    if syntax == "regex":
        return Grammar.regex(definition)
    if excess := lark_excess(definition):
        raise GrammarError(f"A custom tool's grammar {excess}")
    return Grammar(Lark(definition.encode(errors="replace").decode()))


def _echo(body: ResponsesRequest, model: str) -> Json:
    """The settings that a response repeats."""
    optional = {name: getattr(body, name) or None for name in ("instructions", "previous_response_id")}
    return {"model": model, **{name: getattr(body, name) for name in _ECHOED}, **optional}
