"""A request as the worker knows it, whatever it asks for."""

import time
from abc import ABC, abstractmethod

from mlx_engine.errors import EngineError
from mlx_engine.request import Request
from mlx_engine.response.channel import Channel
from mlx_engine.response.chunks import FinishReason, Timings, Usage
from mlx_engine.schedule.sequence import Sequence


class Job(Sequence, ABC):
    __slots__ = ("channel", "has_ended")

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.channel = Channel()
        self.has_ended = False

    @abstractmethod
    def finish(self, end: FinishReason | Exception) -> None: ...

    def _usage(self, completion_tokens: int) -> Usage:
        return Usage(self.prompt_length, self.cached_tokens or 0, completion_tokens)

    def _timings(self, first_token_at: float | None) -> Timings:
        now, first = time.perf_counter(), first_token_at
        later_tokens = len(self.tokens) - self.prompt_length - 1
        return Timings(
            first_token_seconds=first - self.queued_at if first else None,
            total_seconds=now - self.queued_at,
            tokens_per_second=later_tokens / (now - first) if first and later_tokens > 0 else None,
        )


def not_finite(position: int) -> EngineError:
    return EngineError(
        f"The model gave NaN or infinite logits at position {position}. Its weights are damaged or its dtype "
        'overflows: try dtype="bfloat16" or "float32".'
    )
