"""A conversation with a loaded model: asks for each reply, and shows it."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from mlx_engine.chat.messages import Message
from mlx_engine.cli.chat.setup import Setup
from mlx_engine.cli.chat.transcript import Transcript
from mlx_engine.cli.display import answer_pieces, await_first_chunk, show_markdown, show_plain
from mlx_engine.cli.flags import ConstraintFlags, load, with_adapter
from mlx_engine.cli.generate import check_constraint_met
from mlx_engine.cli.terminal import note, printable
from mlx_engine.errors import ContextLengthError, EngineError
from mlx_engine.response.response import Response

if TYPE_CHECKING:
    from mlx_engine.engine import Engine

_REPLY_ROOM = 1024  # tokens kept free for a reply, up to a quarter of the context


class Talk:
    engine: "Engine"
    setup: Setup

    def __init__(self, setup: Setup, transcript: Transcript, is_interactive: bool) -> None:
        self.has_left = False
        self._is_styled = is_interactive and sys.stdout.isatty()
        self.begin(transcript)
        self._open(setup)

    def begin(self, transcript: Transcript) -> None:
        self.transcript = transcript
        self.unanswered: list[Message] = []  # the last request, if it failed
        # For the next message.
        self.images: list[Path] = []
        self.texts: list[str] = []
        self._with_attachments: list[Message] = []  # the request that has them

    def switch(self, model: str) -> None:
        """The old model is freed first, since both may not fit. It is loaded again if the new one fails."""
        self.close()
        try:
            self._open(self.setup.for_another(model))
        except BaseException:
            self._open(self.setup)
            raise
        self.transcript.see_all()

    def constrain(self, constraint: ConstraintFlags) -> None:
        self._bound |= {"grammar": None} | constraint.options()
        self.setup = replace(self.setup, constraint=constraint)

    def close(self) -> None:
        self.engine.close()

    def ask(self, text: str) -> None:
        turns = self._with_attachments = self.transcript.with_question("\n\n".join([*self.texts, text]), self.images)
        try:
            self.reply(turns)
        except EngineError:  # they may be why it failed. After Ctrl-C they stay, until there is a reply.
            self.images, self.texts = [], []
            raise

    def remark(self, text: str) -> None:
        if self._is_styled:
            Console(stderr=True).print(printable(text), style="dim", markup=False, emoji=False, highlight=False)
        else:
            note(text)

    def reply(self, turns: list[Message]) -> None:
        is_attached, self.unanswered = turns is self._with_attachments, turns
        messages, dropped = self.transcript.fit(turns, self._fits)
        response = self.engine.chat(messages, **self._bound, **self.setup.options)
        if dropped:
            self.remark(f"The context is full: dropped the {dropped} oldest messages.")
        pieces = answer_pieces(response)
        try:
            await_first_chunk(response)
            show_markdown(pieces, Console()) if self._is_styled else show_plain(pieces)
        finally:
            response.cancel()
            if response.text or response.finish_reason != "cancelled":
                self.transcript.commit(turns, response.text, dropped)
                if is_attached:
                    self.images, self.texts = [], []
                self.unanswered = []
        check_constraint_met(response)
        if response.finish_reason == "length":
            self.remark(f"[cut short after {response.usage.completion_tokens} tokens]")
        if self._is_styled:
            self.remark(self._summary(response) + "\n")

    def _fits(self, messages: list[Message]) -> bool:
        limit = self.engine.max_length
        room = min(self.setup.options.get("max_tokens", _REPLY_ROOM), limit // 4)
        try:
            return len(self.engine.encode_chat(messages)) + max(room, 1) <= limit
        except ContextLengthError:
            return False

    def _summary(self, response: Response) -> str:
        usage, rate = response.usage, response.timings.tokens_per_second
        used, limit = usage.prompt_tokens + usage.completion_tokens, self.engine.max_length
        speed = f", {rate:.1f}/s" if rate else ""
        return f"{usage.completion_tokens} tokens{speed}; context {used:,} of {limit:,}"

    def _open(self, setup: Setup) -> None:
        grammar, engine = setup.constraint.options(), load(setup.settings)
        try:
            engine.check_options(**setup.options)
            # Before anyone types: a model may have no template, or not see this conversation's images.
            engine.encode_chat(
                [turn for turn in self.transcript.turns if isinstance(turn["content"], list)][:1] or "Hi"
            )
            self._bound = grammar | with_adapter(engine, setup.adapter)
        except BaseException:
            engine.close()
            raise
        self.engine, self.setup = engine, replace(setup, settings=replace(setup.settings, model=engine.model.name))
