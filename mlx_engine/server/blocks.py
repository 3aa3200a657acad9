"""A reply as a run of blocks, each opened, written and closed. Responses and Messages both stream it so."""

import base64
import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from mlx_engine.response.chunks import Chunk, ToolCall
from mlx_engine.response.response import Response
from mlx_engine.server.protocol import Call, Events, Json

_OURS = "mlx-engine:"


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    call: ToolCall | None = None  # once it is finished

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockCall(Call):
    names_events = True

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.reasoning_tokens = 0
        self._open: Block | None = None

    @abstractmethod
    def opened(self, block: Block) -> Events: ...

    @abstractmethod
    def written(self, block: Block, piece: str) -> Events: ...

    @abstractmethod
    def closed(self, block: Block, is_cut_short: bool) -> Events: ...

    @abstractmethod
    def summary(self, response: Response) -> Json:
        """The whole reply, once its blocks are closed."""

    def whole(self, responses: Sequence[Response]) -> Json:
        [response] = responses
        for events in (*(list(self.events(0, chunk)) for chunk in response), self.ending(0, response)):
            list(events)
        return self.summary(response)

    def events(self, index: int, chunk: Chunk) -> Events:
        self.reasoning_tokens += len(chunk.token_ids) * bool(chunk.reasoning)
        if chunk.reasoning:
            yield from self._write(Block("reasoning", len(self.blocks)), chunk.reasoning)
        if chunk.text:
            yield from self._write(Block("text", len(self.blocks)), chunk.text)
        unfinished = {call.id: call for call in chunk.tool_calls}
        for delta in chunk.tool_call_deltas:
            if self._open and self._open.call_id != delta.id:
                yield from self._finish(unfinished)
            yield from self._write(Block("call", len(self.blocks), delta.id, delta.name), delta.arguments)
        yield from self._finish(unfinished)

    def ending(self, index: int, response: Response) -> Events:
        return self._close(is_cut_short=response.finish_reason == "length")

    def _write(self, block: Block, piece: str) -> Iterator[Json | str]:
        if not (self._open and (self._open.kind, self._open.call_id) == (block.kind, block.call_id)):
            yield from self._close()
            self.blocks.append(block)
            self._open = block
            yield from self.opened(block)
        assert self._open
        self._open.pieces.append(piece)
        yield from self.written(self._open, piece) if piece else ()

    def _finish(self, calls: dict[str, ToolCall]) -> Iterator[Json | str]:
        if self._open and self._open.call_id in calls:
            self._open.call = calls[self._open.call_id]
            yield from self._close()

    def _close(self, is_cut_short: bool = False) -> Events:
        block, self._open = self._open, None
        return self.closed(block, is_cut_short) if block else ()


def packed(reasoning: str) -> str:
    """For the opaque field in which a client hands reasoning back. It is not secret."""
    return _OURS + base64.b64encode(reasoning.encode()).decode()


def unpacked(field: object) -> str:
    """Another provider's holds nothing that this model could read."""
    with contextlib.suppress(ValueError):
        if isinstance(field, str) and field.startswith(_OURS):
            return base64.b64decode(field.removeprefix(_OURS)).decode()
    return ""
