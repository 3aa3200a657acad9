"""Turns the items of a Responses conversation into chat messages."""

import json
from typing import Any

from mlx_engine.server.blocks import unpacked
from mlx_engine.server.protocol import Json, read, refusal


def as_messages(items: list[Json]) -> list[Json]:
    """One turn of the assistant's comes as several items: its reasoning, its text, and each call."""
    messages: list[Json] = []

    def turn(*absent: str) -> Json:
        """The assistant's current message, unless it already has one of those parts."""
        if not (messages and messages[-1]["role"] == "assistant" and not any(map(messages[-1].get, absent))):
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        kind, where = item.get("type", "message"), f"input.{index}"
        if kind == "message" and item.get("role") == "assistant":
            turn("content", "tool_calls")["content"] = _content(item.get("content"), where)
        elif kind == "message":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"), where)})
        elif kind == "reasoning":
            if thought := _thought(item, where):
                turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif kind in ("function_call", "custom_tool_call"):
            is_custom = kind == "custom_tool_call"
            text = read(item, "input" if is_custom else "arguments", str, where)
            function = {"name": flat_name(item, where), "arguments": json.dumps({"input": text}) if is_custom else text}
            turn().setdefault("tool_calls", []).append({"id": read(item, "call_id", str, where), "function": function})
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"tool_call_id": read(item, "call_id", str, where), "content": _content(item.get("output"), where)}
            messages.append({"role": "tool", **result})
        else:
            raise refusal(where, f"Items of type {str(kind)[:80]} are not supported.")
    return messages


def flat_name(item: Json, where: str) -> str:
    """The model sees a tool in a namespace as `namespace.name`."""
    return ".".join(filter(None, (str(item.get("namespace") or ""), read(item, "name", str, where))))


def _content(content: Any, where: str) -> Any:
    return [_part(part, where) for part in content] if isinstance(content, list) else content


def _part(part: Any, where: str) -> Json:
    kind = read(part, "type", str, where)
    if kind in ("input_text", "output_text", "text", "refusal"):
        return {"type": "text", "text": read(part, "refusal" if kind == "refusal" else "text", str, where)}
    if kind == "input_image":
        return {"type": "image_url", "image_url": read(part, "image_url", str, where)}
    raise refusal(where, f"Content of type {kind[:80]} is not supported. Send text or an image.")


def _thought(item: Json, where: str) -> str:
    parts: list[Any] = next(
        (item[key] for key in ("content", "summary") if item.get(key) and isinstance(item[key], list)), []
    )
    return unpacked(item.get("encrypted_content")) or "\n\n".join(read(part, "text", str, where) for part in parts)
