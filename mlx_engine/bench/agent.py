"""Holds an agent's conversation with a server, to see how much of it is computed again on each turn."""

import http.client
import itertools
import json
import urllib.request
from collections.abc import Callable
from typing import Any, NamedTuple

from mlx_engine.bench.prompts import PROSE
from mlx_engine.errors import one_line

MOST_RECOMPUTED = 0.05
_TURNS, _REPLY_TOKENS, _TIMEOUT_SECONDS = 10, 64, 600
_SYSTEM = "You look after a project. Use the tools, and then answer."
_PARAMETERS = {"type": "object", "properties": {"newest": {"type": "boolean"}}, "required": ["newest"]}
_TOOLS: list[dict[str, Any]] = [
    {"name": f"{verb}_{thing}", "description": f"{verb.title()} the {thing}.", "parameters": _PARAMETERS}
    for verb, thing in itertools.product(
        ("list", "count", "check", "sort", "archive"), ("files", "tests", "branches", "notes", "builds", "logs")
    )
]
_RESULT = "Done. There were 12, and none needs attention."
Json = dict[str, Any]
Post = Callable[[str, Json], Json]


class Turn(NamedTuple):
    added: list[Json]  # the reply as a client hands it back, and the results of its calls
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int


def _chat(post: Post, history: list[Json], tool: str | None) -> Turn:
    body = {
        "messages": [{"role": "system", "content": _SYSTEM}, *history],
        "tools": [{"type": "function", "function": each} for each in _TOOLS],
        "tool_choice": {"type": "function", "function": {"name": tool}} if tool else "auto",
    }
    reply = post("chat/completions", {**body, "max_tokens": _REPLY_TOKENS})
    message, usage = reply["choices"][0]["message"], reply["usage"]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": _RESULT} for c in message.get("tool_calls") or []]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn([message, *results], usage["prompt_tokens"], cached, usage["completion_tokens"])


def _responses(post: Post, history: list[Json], tool: str | None) -> Turn:
    body = {
        "tools": [{"type": "function", **each} for each in _TOOLS],
        "tool_choice": {"type": "function", "name": tool} if tool else "auto",
    }
    reply = post("responses", {**body, "instructions": _SYSTEM, "input": history, "max_output_tokens": _REPLY_TOKENS})
    items = [item for item in reply["output"] if "call_id" not in item or item.get("status") != "incomplete"]
    results = [
        {"type": "function_call_output", "call_id": item["call_id"], "output": _RESULT}
        for item in items
        if "call_id" in item
    ]
    usage = reply["usage"]
    cached = usage["input_tokens_details"]["cached_tokens"]
    return Turn(items + results, usage["input_tokens"], cached, usage["output_tokens"])


def _messages(post: Post, history: list[Json], tool: str | None) -> Turn:
    body = {
        "tools": [{"name": t["name"], "description": t["description"], "input_schema": _PARAMETERS} for t in _TOOLS],
        "tool_choice": {"type": "tool", "name": tool} if tool else {"type": "auto"},
    }
    reply = post("messages", {**body, "system": _SYSTEM, "messages": history, "max_tokens": _REPLY_TOKENS})
    blocks, usage = reply["content"], reply["usage"]
    results = [{"type": "tool_result", "tool_use_id": b["id"], "content": _RESULT} for b in blocks if "input" in b]
    added = [{"role": "assistant", "content": blocks}] + [{"role": "user", "content": results}] * bool(results)
    cached = usage["cache_read_input_tokens"]
    return Turn(added, usage["input_tokens"] + cached, cached, usage["output_tokens"])


PROTOCOLS = {"chat": _chat, "responses": _responses, "messages": _messages}


def recomputed_share(base: str, protocol: str, model: str, api_key: str | None) -> float | str:
    """Of the last turn's prompt and reply, on the worst turn. Or why the server could not say."""

    def post(route: str, body: Json) -> Json:
        headers = {"Content-Type": "application/json", "anthropic-version": "2023-06-01"}
        data = json.dumps({**body, "model": model, "temperature": 0}).encode()
        request = urllib.request.Request(f"{base}/v1/{route}", data, headers)
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
            return dict(json.load(reply))

    history: list[Json] = []
    turns: list[Turn] = []
    try:
        for number in range(_TURNS):
            asks = number % 2 == 0  # and the next turn has the result of a call
            # With the protocol's name, so that no conversation is cached from the one before.
            history += [{"role": "user", "content": f"({protocol}) {PROSE[number // 2 % len(PROSE)]}"}] * asks
            turns.append(PROTOCOLS[protocol](post, history, _TOOLS[number * 3]["name"] if asks else None))
            history += turns[-1].added
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException) as error:
        return f"not measured: {one_line(error)}"
    shares = (1 - b.cached_tokens / (a.prompt_tokens + a.reply_tokens) for a, b in itertools.pairwise(turns))
    return max(0.0, *shares)
