"""The bodies of /tokenize and /detokenize."""

from typing import Annotated, Any

from pydantic import Field

from mlx_engine.engine import Engine
from mlx_engine.request import check_text_size
from mlx_engine.server.protocol import Body, Items, refusal


class TokenizeRequest(Body):
    model: str = ""
    content: str | None = None
    prompt: str | None = None
    messages: Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] | None = None

    def tokens(self, engine: Engine) -> list[int]:
        if [self.content, self.prompt, self.messages].count(None) != 2:
            raise refusal("content", "Send one of content (plain text), prompt (a raw prompt) or messages.")
        if self.messages is not None:
            return engine.encode_chat(self.messages, tools=self.tools)
        if self.tools:
            raise refusal("tools", "They go with messages.")
        text = self.content or self.prompt or ""
        check_text_size(engine.model.context_length, text)
        return engine.tokenizer.encode(text) if self.prompt is None else engine.tokenizer.encode_raw(text)


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Annotated[list[int], Field(max_length=2**20, fail_fast=True)]
