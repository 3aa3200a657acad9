"""A reply as a Message object, and as the events that build it."""

import secrets
from collections.abc import Sequence

from mlx_engine.response.response import Response
from mlx_engine.server.blocks import Block, BlockCall, packed
from mlx_engine.server.errors import ApiError
from mlx_engine.server.protocol import Events, Json

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageEvents(BlockCall):
    def __init__(self, model: str, max_tokens: int, shows_thinking: bool) -> None:
        super().__init__()
        self._header = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
        self._max_tokens, self._shows_thinking = max_tokens, shows_thinking
        self._has_started = False

    def opening(self, responses: Sequence[Response]) -> Events:
        self._has_started = True
        usage = {"input_tokens": responses[0].prefill_progress[1], "output_tokens": 0}  # the last event corrects it
        message: Json = {**self._header, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def keep_alive(self) -> Events:
        return [{"type": "ping"}] if self._has_started else ()

    def opened(self, block: Block) -> Events:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def written(self, block: Block, piece: str) -> Events:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: piece})] if self._shows_thinking or block.kind != "reasoning" else ()

    def closed(self, block: Block, is_cut_short: bool) -> Events:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": self._content(block)["signature"]})
        if block.kind != "call" or block.call:  # an agent runs a call as soon as its block stops
            yield {"type": "content_block_stop", "index": block.index}

    def summary(self, response: Response) -> Json:
        content = [self._content(block) for block in self.blocks if block.kind != "call" or block.call]
        return {**self._header, "content": content, **self._why(response), "usage": _usage(response)}

    def closing(self, responses: Sequence[Response]) -> Events:
        yield {"type": "message_delta", "delta": self._why(responses[0]), "usage": _usage(responses[0])}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Events:
        yield error.anthropics_body

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown, hidden = (block.text, "") if self._shows_thinking else ("", block.text)
            return {"type": "thinking", "thinking": shown, "signature": packed(hidden)}
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": block.call.arguments if block.call else {},
        }

    def _why(self, response: Response) -> Json:
        if response.finish_reason == "length":
            is_asked = response.usage.completion_tokens >= self._max_tokens
            reason = "max_tokens" if is_asked else "model_context_window_exceeded"
        else:
            reason = "tool_use" if response.tool_calls else "stop_sequence" if response.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": response.stop_string if reason == "stop_sequence" else None}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(response: Response) -> Json:
    usage = response.usage
    cache = {"cache_read_input_tokens": usage.cached_tokens, "cache_creation_input_tokens": 0}
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        **cache,
    }
