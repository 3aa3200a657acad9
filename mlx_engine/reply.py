"""Turns a reply's tokens into the chunks that its reader gets."""

from mlx_engine.channel import Channel
from mlx_engine.chunks import Chunk, FinishReason, TokenLogprob
from mlx_engine.dialogue.splitter import Pieces
from mlx_engine.dialogue.turn import ReplyForm
from mlx_engine.errors import GrammarError
from mlx_engine.request import Options
from mlx_engine.text.stream import StopFilter
from mlx_engine.text.tokenizer import Tokenizer


class Reply:
    """Bytes become text, reasoning and tool calls are split off, and the answer is cut at a stop string."""

    def __init__(
        self, channel: Channel, tokenizer: Tokenizer, options: Options, form: ReplyForm, starts_text: bool
    ) -> None:
        self._channel, self._tokenizer, self._answer_grammar = channel, tokenizer, form.answer
        self._text = tokenizer.stream(continuation=not starts_text)
        self._splitter = form.splitter()
        self._stops = StopFilter(options.stop)
        self._no_logprobs = None if options.logprobs is None else ()
        self.token_count = 0

    def add(self, token: int, logprobs: list[tuple[int, float]] | None) -> bool:
        """True if the token completed a stop string."""
        self.token_count += 1
        text = self._text.push(token)
        pieces = self._splitter.push(text, self._tokenizer.id_to_token(token)) if self._splitter else Pieces(text=text)
        entry = (self._describe(logprobs),) if logprobs else None
        self._channel.send(Chunk(self._stops.push(pieces.text), (token,), entry, pieces.reasoning, tuple(pieces.calls)))
        if self._stops.stopped and self._answer_grammar:
            answer = "".join(chunk.text for chunk in self._channel.chunks)
            if not self._answer_grammar.matches(answer):
                raise GrammarError(
                    f"A stop string cut the reply at {answer[-40:]!r}, before it met its constraint. Remove the stop."
                )
        return self._stops.stopped

    def close(self, reason: FinishReason) -> FinishReason:
        """Sends what was held back."""
        text = self._text.flush()
        pieces = self._splitter.push(text, final=True) if self._splitter else Pieces(text=text)
        rest = self._stops.push(pieces.text, final=True)
        if rest or pieces.reasoning:
            self._channel.send(Chunk(rest, (), self._no_logprobs, pieces.reasoning))
        return "tool_calls" if reason == "stop" and self._splitter and self._splitter.has_calls else reason

    def _describe(self, logprobs: list[tuple[int, float]]) -> TokenLogprob:
        chosen, *top = (TokenLogprob(token, self._tokenizer.id_to_bytes(token), value) for token, value in logprobs)
        return TokenLogprob(chosen.token_id, chosen.bytes, chosen.logprob, tuple(top))
