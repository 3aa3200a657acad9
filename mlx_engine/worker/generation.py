"""One request on its way through the worker: how its tokens are picked, and when it ends."""

import time
from collections.abc import Iterable
from collections.abc import Sequence as Tokens
from concurrent.futures import Executor, Future
from itertools import repeat, takewhile

from mlx_engine.chat.turn import ReplyForm
from mlx_engine.chat.writer import Writer
from mlx_engine.errors import EngineError
from mlx_engine.grammar.helper import Helper
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.grammar.trial import LONGEST_TRIAL, Masks, Trial
from mlx_engine.request import Request
from mlx_engine.response.chunks import FinishReason, Outcome, TokenLogprob
from mlx_engine.sample.penalties import Penalties
from mlx_engine.sample.sampler import Draw, Pick
from mlx_engine.speculate.guesser import Guesser
from mlx_engine.speculate.source import Candidate
from mlx_engine.text.tokenizer import TextTokenizer
from mlx_engine.worker.job import Job, not_finite

Verdict = FinishReason | int  # why the reply ends, or else how many of its last tokens are taken back


class Generation(Job):
    """What it adds to a sequence depends only on the tokens, never on the KV, so preemption cannot disturb it."""

    __slots__ = (
        "_eos",
        "_eos_ids",
        "_first_token_at",
        "_form",
        "_guesser",
        "_held",
        "_helper",
        "_matcher",
        "_penalties",
        "_tokenizer",
        "_trial",
        "_writer",
        "has_waited",
    )

    def __init__(
        self,
        request: Request,
        tokenizer: TextTokenizer,
        eos_ids: frozenset[int],
        form: ReplyForm,
        matcher: Matcher | None,
    ) -> None:
        super().__init__(request)
        self.has_waited = False  # for a slow mask
        self._tokenizer, self._eos_ids, self._form = tokenizer, eos_ids, form
        self._matcher = matcher  # shared until `begin`
        # Made at the first token, so that a queued request costs little more than its prompt.
        self._writer: Writer | None = None
        self._penalties: Penalties | None = None
        self._helper: Helper[Verdict] | None = None
        self._trial: Trial | None = None
        self._held: tuple[Pick, ...] = ()  # on trial
        self._guesser: Guesser | None = None
        self._eos: TokenLogprob | None = None
        self._first_token_at: float | None = None

    @property
    def max_length(self) -> int:
        """Tokens on trial may pass the limit, since they may yet be taken back."""
        return self.request.max_length + (min(self.request.spare, LONGEST_TRIAL) if self._held else 0)

    @property
    def candidate(self) -> Candidate:
        """For guesses. A reply whose masks are slow takes none."""
        is_slow = self._helper and (self.is_paused or self._helper.is_slow)
        return Candidate(self, self._guesser, 0 if is_slow else max(0, self.request.max_length - self.length - 1))

    @property
    def job(self) -> "Future[Verdict]":
        """What a paused reply is waiting for."""
        assert self._helper and self._helper.job
        return self._helper.job

    def begin(self, speculates: bool, pool: Executor) -> None:
        """Makes what picking tokens needs, unless that was done before a preemption."""
        if self._writer is not None:
            return
        options, start = self.request.options, self._matcher
        starts_text = self.prompt_length == 1 and self.tokens[0] == self._tokenizer.bos_id and not start
        self._writer = Writer(self.channel, self._tokenizer, options, self._form, starts_text, start)
        self._penalties = Penalties(options, self.request.prompt.ids) if Penalties.are_needed(options) else None
        if start:
            self._matcher, self._helper = start.fork(), Helper(pool)
            plain = start.plain and start.plain.fork()
            self._trial = Trial(self._matcher, plain, self._form.has_schemas, self._form.is_within_text)
        if speculates and self.request.max_length - len(self.tokens) > 2:
            self._start_guessing(self.tokens)

    def acceptable(self, guesses: Tokens[int]) -> list[int]:
        """The guesses up to the first that could not be taken."""
        if not guesses:
            return []
        draft = list(takewhile(lambda token: token >= 0 and token not in self._eos_ids, guesses[: self.candidate.room]))
        return draft[: self._trial.count_allowed(draft)] if self._trial and draft else draft

    def draws(self, guesses: Tokens[int]) -> list[Draw]:
        """How to pick the next token, and the one after each guess should that guess be right."""
        trial, penalties, request = self._trial, self._penalties, self.request
        masks: Iterable[Masks] = repeat(Masks())
        if trial and self._helper:
            first, later = trial.masks(), self._helper.masks_after(trial.ahead, list(guesses)) if guesses else []
            masks = [first, *trial.masks_after(guesses, later)]
        for pick in self._held:
            penalties = penalties and penalties.after(pick.token)
        draws: list[Draw] = []
        for guess, each in zip((None, *guesses), masks, strict=False):
            penalties = penalties.after(guess) if penalties and guess is not None else penalties
            draws.append(Draw(request.options, request.seed, len(self.tokens) + len(draws), penalties, *each))
        return draws

    def accept(self, pick: Pick, is_last: bool) -> Verdict | None:
        """Streams the token that the scheduler has just appended. None means that the verdict must wait for `job`.

        `is_last` is false where the pass has already picked the token after this one.
        """
        if not pick.is_finite:
            raise not_finite(len(self.tokens) - 1)
        self._first_token_at = self._first_token_at or time.perf_counter()
        if self._helper is None:
            self._observe(pick)
            return self._take(pick) or 0
        is_ready = self._helper.start(lambda: self._follow(pick, is_last))
        self.has_waited |= not is_ready
        return self.job.result() if is_ready else None

    def finish(self, end: FinishReason | Exception) -> None:
        self.has_ended = True
        if self._helper and self._helper.job:  # it may still be writing to the reply
            self._helper.job.add_done_callback(lambda _: self._close(end))
        else:
            self._close(end)

    def _follow(self, pick: Pick, is_last: bool) -> Verdict:
        """Takes a token under a constraint, and makes the next mask ready."""
        assert self._trial and self._writer
        picks, self._held = (*self._held, pick), ()
        is_end = len(picks) == 1 and pick.token in self._eos_ids
        ruling = "take" if is_end else self._trial.judge(pick.token, len(self.tokens) >= self.request.max_length)
        if ruling == "undo":
            if self._guesser and len(picks) > 1:  # it has seen the held ones
                self._start_guessing(self.tokens[: -len(picks)])
            self._trial.masks()
            return len(picks)
        if ruling == "hold":
            picks, self._held = (), picks
            if len(self.tokens) >= self.max_length:
                return self._writer.close("length")
        for each in picks:
            if reason := self._take(each):
                return reason
        self._observe(pick)
        if is_last:
            self._trial.masks()
        return 0

    def _start_guessing(self, tokens: Tokens[int]) -> None:
        self._guesser = Guesser(tokens, self._trial.forced_tokens if self._trial else None)

    def _observe(self, pick: Pick) -> None:
        if self._guesser:
            self._guesser.observe(pick.token)

    def _take(self, pick: Pick) -> FinishReason | None:
        """Gives the reason if the reply ends here."""
        assert self._writer is not None
        if pick.token in self._eos_ids:
            self._eos = TokenLogprob.of(pick.logprobs, self._tokenizer.id_to_bytes) if pick.logprobs else None
            return self._writer.close("stop")
        if self._penalties:
            self._penalties.count(pick.token)
        if self._matcher:
            self._matcher.accept(pick.token)
        if self._writer.add(pick.token, pick.logprobs):
            return self._writer.close("stop")
        is_full = self.prompt_length + self._writer.token_count >= self.request.max_length
        if self._trial and self._trial.is_finished(is_last_chance=is_full or not self._eos_ids):
            return self._writer.close("stop")
        return self._writer.close("length") if is_full else None

    def _close(self, end: FinishReason | Exception) -> None:
        # A Response may be kept long after its reply.
        writer, self._writer = self._writer, None
        self._matcher = self._penalties = self._guesser = self._trial = self._helper = None
        if writer and end == "cancelled":
            try:
                end = writer.close(end)
            except EngineError as error:
                end = error
        if isinstance(end, Exception):
            self.channel.close(end)
        else:
            usage, timings = self._usage(writer.token_count if writer else 0), self._timings(self._first_token_at)
            self.channel.close(Outcome(end, usage, timings, writer.stop_string if writer else None, self._eos))
