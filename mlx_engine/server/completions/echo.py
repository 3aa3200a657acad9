"""A completion that starts with its prompt, and with that prompt's log-probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mlx_engine.engine import Engine
from mlx_engine.response.chunks import TokenLogprob
from mlx_engine.response.response import Response
from mlx_engine.server.completions.shapes import CompletionShapes, token_counts
from mlx_engine.server.protocol import Json, Start, refusal


@dataclass
class Echo:
    """One choice. Scoring the prompt and continuing it are two requests, and either may be absent."""

    text: str
    ids: list[int]
    first: TokenLogprob | None  # nothing predicts it, so its value is never shown
    added: str = ""  # a BOS that is among the ids but not in the text
    scoring: Response | None = None
    reply: Response | None = None

    @classmethod
    def started(cls, engine: Engine, prompt: Any, **options: Any) -> "Echo":
        tokenizer, top = engine.tokenizer, options["logprobs"]
        if not prompt:
            raise refusal("prompt", "It is empty.")
        ids = engine.encode_prompt(prompt)
        first = None if top is None else TokenLogprob(ids[0], tokenizer.id_to_bytes(ids[0]), 0.0)
        echo = cls(prompt if isinstance(prompt, str) else tokenizer.decode(ids), ids, first)
        if ids[0] == tokenizer.bos_id and not echo.text.startswith(bos := tokenizer.decode(ids[:1])):
            echo.added = bos
        if top is not None and ids[1:]:
            [echo.scoring] = engine.queue.score(ids[:1], [ids[1:]], logprobs=top, adapter=options["adapter"]).responses
        if options["max_tokens"] != 0:
            echo.reply = engine.complete(ids, **options)
        return echo

    @property
    def responses(self) -> list[Response]:
        return [each for each in (self.scoring, self.reply) if each]

    @property
    def logprobs(self) -> Sequence[TokenLogprob] | None:
        """With any EOS, since lm-eval takes the last entry for the generated token's and drops it."""
        later = (entry for each in self.responses for entry in (*(each.logprobs or ()), each.eos_logprob) if entry)
        return [self.first, *later] if self.first else None


class EchoShapes(CompletionShapes):
    def __init__(self, model: str, starts: Callable[..., list[Start]], choices_per_prompt: int) -> None:
        super().__init__(model, partial(starts, call=self._start), choices_per_prompt, streams_usage=False)
        self._echoes: list[Echo] = []

    def whole(self, responses: Sequence[Response]) -> Json:
        choices = []
        for index, echo in enumerate(self._echoes):
            self._offsets[index] = -len(echo.added)
            if logprobs := self._logprobs(index, echo.logprobs):
                logprobs["text_offset"][0] = 0
                logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
            text, reason = (echo.reply.text, echo.reply.finish_reason) if echo.reply else ("", "length")
            choices.append({"index": index, "text": echo.text + text, "logprobs": logprobs, "finish_reason": reason})
        prompt = sum(len(echo.ids) for echo in self._echoes[:: self._choices_per_prompt])
        usage = token_counts(prompt, 0, sum(response.usage.completion_tokens for response in responses))
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": usage}

    def _start(self, engine: Engine, prompt: Any, **options: Any) -> list[Response]:
        self._echoes.append(echo := Echo.started(engine, prompt, **options))
        return echo.responses
