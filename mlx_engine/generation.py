"""One request on its way through the worker: how its tokens are picked, and when it ends."""

import secrets
import time
from collections.abc import Iterable
from itertools import islice, takewhile

from mlx_engine.channel import Channel
from mlx_engine.chunks import FinishReason, Outcome, Timings, Usage
from mlx_engine.decode.penalties import Penalties
from mlx_engine.decode.sampling import Pick, Row
from mlx_engine.dialogue.turn import ReplyForm
from mlx_engine.draft.guesses import LONGEST_DRAFT, Guesser
from mlx_engine.errors import EngineError, GrammarError
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.reply import Reply
from mlx_engine.request import Request
from mlx_engine.schedule.sequence import Sequence
from mlx_engine.text.tokenizer import Tokenizer


class Generation(Sequence):
    """Its state depends only on its tokens, never on its KV, so preemption cannot disturb it."""

    __slots__ = (
        "_eos_ids",
        "_first_token_at",
        "_form",
        "_matcher",
        "_penalties",
        "_queued_at",
        "_reply",
        "_tokenizer",
        "channel",
        "guesser",
        "seed",
    )

    def __init__(
        self, request: Request, tokenizer: Tokenizer, eos_ids: frozenset[int], form: ReplyForm, matcher: Matcher | None
    ) -> None:
        super().__init__(request)
        self.channel = Channel()
        self.seed = secrets.randbits(64) if request.options.seed is None else request.options.seed
        self._tokenizer, self._eos_ids, self._form = tokenizer, eos_ids, form
        self._matcher = matcher  # shared until `begin`
        # Made at the first token, so that a queued request costs little more than its prompt.
        self._reply: Reply | None = None
        self._penalties: Penalties | None = None
        self.guesser: Guesser | None = None
        self._queued_at = time.perf_counter()
        self._first_token_at: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.channel.end is not None

    @property
    def room_for_guesses(self) -> int:
        return self.request.max_length - self.length - 1

    def begin(self, speculates: bool) -> None:
        """Makes what picking tokens needs, unless that was done before a preemption."""
        if self._reply is None:
            options = self.request.options
            starts_text = self.prompt_length == 1 and self.tokens[0] == self._tokenizer.bos_id and not self._matcher
            self._reply = Reply(self.channel, self._tokenizer, options, self._form, starts_text)
            self._penalties = Penalties(options, self.tokens) if Penalties.are_needed(options) else None
            self._matcher = self._matcher.fork() if self._matcher else None
            self.guesser = Guesser(self.tokens) if speculates and self.room_for_guesses > 1 else None

    def set_draft(self, guesses: Iterable[int]) -> None:
        """Takes the guesses up to the first that could not be accepted."""
        draft = list(takewhile(lambda token: token not in self._eos_ids, islice(guesses, self.room_for_guesses)))
        self.draft = draft[: self._matcher.count_allowed(draft)] if self._matcher and draft else draft

    def rows(self) -> list[Row]:
        """How to pick the next token, and the one after each guess should that guess be right."""
        matcher, penalties = self._matcher, self._penalties
        rows = [Row(self.request.options, self.seed, len(self.tokens), penalties, matcher.mask() if matcher else None)]
        matcher = matcher.fork() if matcher and self.draft else None
        for guess in self.draft:
            penalties = penalties.after(guess) if penalties else None
            try:
                if matcher:
                    matcher.accept(guess)
                mask = matcher.mask() if matcher else None
            except GrammarError:
                break  # it is an error only if the reply really gets there
            rows.append(rows[-1]._replace(position=rows[-1].position + 1, penalties=penalties, mask=mask))
        return rows

    def accept(self, pick: Pick) -> FinishReason | None:
        """Appends a token and streams it. Gives the reason if the reply ends here."""
        assert self._reply is not None
        if not pick.is_finite:
            raise EngineError(
                f"The model gave NaN or infinite logits at position {len(self.tokens)}. Its weights are "
                'damaged or its dtype overflows: try dtype="bfloat16" or "float32".'
            )
        self._first_token_at = self._first_token_at or time.perf_counter()
        self.tokens.append(pick.token)
        if pick.token in self._eos_ids:
            return "stop"
        if self._penalties:
            self._penalties.count(pick.token)
        if self._matcher:
            self._matcher.accept(pick.token)
        is_full = len(self.tokens) >= self.request.max_length
        if self._reply.add(pick.token, pick.logprobs):
            return "stop"
        if self._matcher and self._matcher.is_finished(thorough=is_full or not self._eos_ids):
            return "stop"
        if self.guesser:
            self.guesser.observe(pick.token, self._matcher.forced_tokens(LONGEST_DRAFT) if self._matcher else ())
        return "length" if is_full else None

    def finish(self, end: FinishReason | Exception) -> None:
        self._matcher = self._penalties = self.guesser = None  # a Response may be kept long after its reply
        if isinstance(end, Exception):
            self.channel.close(end)
            return
        end = self._reply.close(end) if self._reply else end
        usage = Usage(self.prompt_length, self.cached_tokens or 0, self._reply.token_count if self._reply else 0)
        self.channel.close(Outcome(end, usage, self._timings()))

    def _timings(self) -> Timings:
        now, first = time.perf_counter(), self._first_token_at
        later_tokens = len(self.tokens) - self.prompt_length - 1
        return Timings(
            first_token_seconds=first - self._queued_at if first else None,
            total_seconds=now - self._queued_at,
            tokens_per_second=later_tokens / (now - first) if first and later_tokens > 0 else None,
        )
