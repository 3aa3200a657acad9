"""Shows a model its tools, and their use so far, in the form that its template takes."""

import json
from typing import Any

from mlx_engine.chat.dialect import Dialect
from mlx_engine.chat.formats.calling import Declarations
from mlx_engine.chat.formats.tagged import TAGGED
from mlx_engine.chat.messages import Message

# It holds no example of a name or a value, since a small model would copy it into its arguments.
_INSTRUCTIONS = """You can call these tools:
{tools}

To call one, start your reply with <tool_call>, write a JSON object with its "name" and its "arguments", \
and end with </tool_call>."""


def present(dialect: Dialect, messages: list[Message], tools: Declarations) -> tuple[list[Message], Declarations]:
    """The messages, and the tools that are left for the template to show."""
    shown: list[Message] = []
    for exchange in _exchanges(list(map(_with_speaker, messages))):
        calls = exchange[0].get("tool_calls", ())
        is_native = dialect.is_native and all(isinstance(call["function"]["arguments"], dict) for call in calls)
        shown += dialect.calling.shown(exchange) if is_native else _as_text(exchange)
    if dialect.is_native or not tools:
        return dialect.calling.adapted(shown, tools)
    instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    own = [shown.pop(0)["content"]] if shown[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, instructions])}, *shown], []


def _with_speaker(message: Message) -> Message:
    """Templates have no place for a speaker's name, so it goes before the text. A tool's name is its call's."""
    if "name" not in message or message["role"] == "tool":
        return message
    others = {key: value for key, value in message.items() if key != "name"}
    return others | {"content": message["content"] and f"{message['name']}: {message['content']}"}


def _exchanges(messages: list[Message]) -> list[list[Message]]:
    """Each message, with the results of its calls. A result with no known id goes with the message before it."""
    exchanges: list[list[Message]] = []
    callers: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool" and exchanges and exchanges[-1][0]["role"] != "tool":
            callers.get(message.get("tool_call_id", ""), exchanges[-1]).append(message)
        else:
            exchanges.append([message])
            callers |= {str(call["id"]): exchanges[-1] for call in message.get("tool_calls", ()) if call["id"]}
    return list(map(_paired, exchanges))


def _paired(exchange: list[Message]) -> list[Message]:
    """Models pair calls with results by their order, so the calls that have none go last."""
    message, *results = exchange
    if "tool_calls" not in message:
        return exchange
    answered = {result.get("tool_call_id") for result in results}
    calls = sorted(message["tool_calls"], key=lambda call: str(call["id"]) not in answered)
    places = {str(call["id"]): place for place, call in enumerate(calls)}
    results.sort(key=lambda result: places.get(result.get("tool_call_id", ""), len(places)))
    return [message | {"tool_calls": calls}, *results]


def _as_text(exchange: list[Message]) -> list[Message]:
    first, results = exchange[0], [message for message in exchange if message["role"] == "tool"]
    parts = [first["content"]]
    for function in (call["function"] for call in first.get("tool_calls", ())):
        arguments = function["arguments"] if isinstance(function["arguments"], str) else _json(function["arguments"])
        head = TAGGED.head.replace("NAME", function["name"])
        parts.append(TAGGED.opening + head + arguments + TAGGED.tail + TAGGED.closing)
    said = {key: value for key, value in first.items() if key != "tool_calls"}
    responses = "\n".join(f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    plain = [] if first["role"] == "tool" else [said | {"content": "\n".join(filter(None, parts))}]
    return plain + [{"role": "user", "content": responses}] * bool(results)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
