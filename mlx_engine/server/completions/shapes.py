"""Replies in OpenAI's shapes, whole and as stream events."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlx_engine.engine import Engine
from mlx_engine.response.chunks import Chunk, TokenLogprob
from mlx_engine.response.response import Response
from mlx_engine.server.protocol import Call, Events, Json, Start

Starts = Callable[[Engine, Mapping[str, Any]], list[Start]]


class Shapes(Call):
    """The replies of one request. A subclass says how a choice looks."""

    id_prefix: str
    whole_object: str
    event_object: str

    def __init__(self, model: str, starts: Starts, choices_per_prompt: int, streams_usage: bool) -> None:
        self._header = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._starts, self._choices_per_prompt, self._streams_usage = starts, choices_per_prompt, streams_usage
        self._calls: dict[int, list[str]] = {}  # the ids of those begun, for each choice that has begun
        self._offsets: Counter[int] = Counter()

    def starts(self, engine: Engine, defaults: Mapping[str, Any]) -> list[Start]:
        return self._starts(engine, defaults)

    def whole(self, responses: Sequence[Response]) -> Json:
        choices = [self._choice(index, response) for index, response in enumerate(responses)]
        usage = _usage(responses, self._choices_per_prompt)
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": usage}

    def events(self, index: int, chunk: Chunk) -> Events:
        return (
            [self._event(index, chunk)]
            if chunk.text or chunk.reasoning or chunk.tool_call_deltas or chunk.logprobs
            else ()
        )

    def ending(self, index: int, response: Response) -> Events:
        yield self._event(index, Chunk(""), response.finish_reason)

    def closing(self, responses: Sequence[Response]) -> Events:
        if self._streams_usage:
            usage = _usage(responses, self._choices_per_prompt)
            yield {**self._header, "object": self.event_object, "choices": [], "usage": usage}
        yield "[DONE]"

    def _event(self, index: int, chunk: Chunk, finish_reason: str | None = None) -> Json:
        choice = {"index": index, **self._delta(index, chunk), "finish_reason": finish_reason}
        return {**self._header, "object": self.event_object, "choices": [choice]}

    @abstractmethod
    def _choice(self, index: int, response: Response) -> Json: ...

    @abstractmethod
    def _delta(self, index: int, chunk: Chunk) -> Json: ...


class ChatShapes(Shapes):
    id_prefix, whole_object, event_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self, responses: Sequence[Response]) -> Events:
        """The official client needs the choices opened in order."""
        return [self._event(index, Chunk("")) for index in range(len(responses))]

    def _choice(self, index: int, response: Response) -> Json:
        message = response.message
        if response.tool_calls and not response.text:
            message["content"] = None
        logprobs = _chat_logprobs(response.logprobs)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": response.finish_reason}

    def _delta(self, index: int, chunk: Chunk) -> Json:
        delta: Json = {} if index in self._calls else {"role": "assistant", "content": ""}
        begun, calls = self._calls.setdefault(index, []), []
        for piece in chunk.tool_call_deltas:
            call: Json = {"function": {"arguments": piece.arguments}}
            if piece.id not in begun:
                begun.append(piece.id)
                call = {"id": piece.id, "type": "function", "function": {"name": piece.name, **call["function"]}}
            calls.append({"index": len(begun) - 1, **call})
        parts = {"content": chunk.text, "reasoning_content": chunk.reasoning, "tool_calls": calls}
        delta |= {key: value for key, value in parts.items() if value}
        return {"delta": delta, "logprobs": _chat_logprobs(chunk.logprobs)}


class CompletionShapes(Shapes):
    id_prefix, whole_object, event_object = "cmpl-", "text_completion", "text_completion"

    def _choice(self, index: int, response: Response) -> Json:
        logprobs = self._logprobs(index, response.logprobs)
        return {"index": index, "text": response.text, "logprobs": logprobs, "finish_reason": response.finish_reason}

    def _delta(self, index: int, chunk: Chunk) -> Json:
        return {"text": chunk.text, "logprobs": self._logprobs(index, chunk.logprobs)}

    def _logprobs(self, index: int, entries: Sequence[TokenLogprob] | None) -> Json | None:
        if entries is None:
            return None
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.bytes)  # the characters that it starts
        return {
            "tokens": [_token(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{_token(other): other.logprob for other in reversed(entry.top)} for entry in entries],
            "text_offset": offsets,
        }


def _chat_logprobs(entries: Sequence[TokenLogprob] | None) -> Json | None:
    def described(entry: TokenLogprob) -> Json:
        return {"token": _token(entry), "logprob": entry.logprob, "bytes": list(entry.bytes)}

    if entries is None:
        return None
    return {"content": [{**described(entry), "top_logprobs": list(map(described, entry.top))} for entry in entries]}


def _token(entry: TokenLogprob) -> str:
    return entry.bytes.decode(errors="backslashreplace")


def _usage(responses: Sequence[Response], choices_per_prompt: int) -> Json:
    firsts = [response.usage for response in responses[::choices_per_prompt]]  # a prompt counts once
    completion = sum(response.usage.completion_tokens for response in responses)
    return token_counts(
        sum(each.prompt_tokens for each in firsts), sum(each.cached_tokens for each in firsts), completion
    )


def token_counts(prompt: int, cached: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
