"""Turns a reply's tokens into the chunks that its reader gets."""

from mlx_engine.chat.splitter import Pieces
from mlx_engine.chat.turn import ReplyForm
from mlx_engine.errors import GrammarError
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.request import Options
from mlx_engine.response.channel import Channel
from mlx_engine.response.chunks import Chunk, FinishReason, TokenLogprob
from mlx_engine.text.stream import StopFilter
from mlx_engine.text.tokenizer import TextTokenizer


class Writer:
    """Bytes become text, reasoning and tool calls are split off, and the answer is cut at a stop string."""

    def __init__(
        self,
        channel: Channel,
        tokenizer: TextTokenizer,
        options: Options,
        form: ReplyForm,
        starts_text: bool,
        start: Matcher | None,
    ) -> None:
        """`start` is the constraint before any token."""
        self._channel, self._tokenizer, self._start = channel, tokenizer, start
        self._grammar, self._schema = form.answer, form.answer.schema if form.answer else None
        self._text = tokenizer.stream(continuation=not starts_text)
        self._splitter = form.splitter()
        self._order = self._schema.key_order() if self._schema else None
        self._stops = StopFilter(options.stop)
        self._no_logprobs = None if options.logprobs is None else ()
        self.token_count = 0

    @property
    def stop_string(self) -> str | None:
        return self._stops.stopped

    def add(self, token: int, logprobs: list[tuple[int, float]] | None) -> bool:
        """True if the token completed a stop string."""
        self.token_count += 1
        pieces = self._pieces(self._text.push(token), self._tokenizer.id_to_token(token), final=False)
        entry = (TokenLogprob.of(logprobs, self._tokenizer.id_to_bytes),) if logprobs else None
        calls = tuple(pieces.calls), tuple(pieces.deltas)
        self._channel.send(Chunk(pieces.text, (token,), entry, pieces.reasoning, *calls))
        return bool(self.stop_string)

    def close(self, reason: FinishReason) -> FinishReason:
        """Sends what was held back, and raises if a reply that looks whole does not meet its constraint."""
        if self._splitter:
            self._splitter.is_cut_short = reason != "stop"
        pieces = self._pieces(self._text.flush(), "", final=True)
        if pieces.text or pieces.reasoning:
            self._channel.send(Chunk(pieces.text, (), self._no_logprobs, pieces.reasoning))
        if reason != "stop" and not self._stops.stopped:
            return reason
        if self._splitter and self._splitter.has_calls:
            return "tool_calls"
        if self._grammar:
            answer = "".join(chunk.text for chunk in self._channel.chunks)
            if self._stops.stopped and not self._is_whole_when_cut(answer):
                raise GrammarError(
                    f"A stop string cut the reply at {answer[-40:]!r}, before it met its constraint. Remove the stop."
                )
            if self._schema:
                self._schema.value(answer)
        return "stop"

    def _pieces(self, text: str, token: str, final: bool) -> Pieces:
        pieces = self._splitter.push(text, token, final) if self._splitter else Pieces(text=text)
        pieces.text = self._stops.push(self._order.push(pieces.text, final) if self._order else pieces.text, final)
        return pieces

    def _is_whole_when_cut(self, answer: str) -> bool:
        assert self._grammar and self._start
        if not self._grammar.source.tokens:
            return self._grammar.matches(answer)
        # Text does not show which tokens spelt it, so the tokens are matched, less the bytes that were cut.
        tokens = [token for chunk in self._channel.chunks for token in chunk.token_ids]
        tail = b""
        while tokens and len(tail) < len(self._stops.cut.encode()):
            tail = self._tokenizer.id_to_bytes(tokens.pop()) + tail
        kept = tail[: len(tail) - len(self._stops.cut.encode())]
        tokens += self._tokenizer.encode_exactly(kept.decode(errors="ignore"))
        matcher = self._start.fork()
        return matcher.accept_prefix(tokens) == len(tokens) and matcher.is_satisfied
