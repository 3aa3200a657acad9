"""`mlx-engine chat`: reads turns and slash commands, from a terminal or a pipe."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from rich.console import Console

from mlx_engine.chat.messages import Message
from mlx_engine.cli.conversation import Conversation
from mlx_engine.cli.display import answer_pieces, await_first_chunk, show_markdown, show_plain
from mlx_engine.cli.flags import load
from mlx_engine.cli.generate import check_constraint_met
from mlx_engine.cli.grammar import read_constraint
from mlx_engine.cli.terminal import note, printable
from mlx_engine.errors import ContextLengthError, EngineError, InvalidRequestError
from mlx_engine.request import OPTION_NAMES
from mlx_engine.response.response import Response
from mlx_engine.settings import Settings
from mlx_engine.text import strict_json

if TYPE_CHECKING:
    from mlx_engine.engine import Engine

_HELP = """\
/clear           forget the conversation
/system [TEXT]   show or set the system message; "off" removes it
/set [NAME [V]]  show the options, set one, or reset it
/grammar FILE    hold replies to GBNF or a .json schema; "off" frees them
/image FILE      attach an image to the next message
/retry           ask for the last reply again
/save FILE       write the conversation as JSON
/load FILE       continue a saved conversation
Alt-Enter adds a line. Ctrl-C stops a reply. Ctrl-D leaves."""
_COMMAND = re.compile(r"/([A-Za-z]+)(?:\s+(.*))?", re.DOTALL)
_SETTABLE = (*(name for name in OPTION_NAMES if name != "logprobs"), "thinking", "reasoning_effort")
_REPLY_ROOM = 1024  # tokens kept free for a reply, up to a quarter of the context


def run(loading: Settings, system: str | None, options: dict[str, Any]) -> None:
    is_interactive = sys.stdin.isatty()
    with load(loading) as engine:
        engine.tokenizer.encode_chat("Hi")  # a model with no template is refused before anyone types
        chat = Chat(engine, Conversation(system), options, is_interactive)
        if is_interactive:
            chat.remark(f"{engine.model.name}. /help lists the commands; Ctrl-D leaves.")
        failed = False
        for line in _typed_lines() if is_interactive else (line.rstrip("\n") for line in sys.stdin):
            try:
                chat.handle(line)
            except BrokenPipeError:
                raise
            except (EngineError, OSError) as error:
                note(f"error: {error}")
                failed = True
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                chat.remark("Stopped.")
    if failed and not is_interactive:
        raise typer.Exit(1)


def _typed_lines() -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # History stays in memory: what people ask is not written to disk unless they /save it.
    prompt: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    while True:
        try:
            yield prompt.prompt(prompt_continuation="  ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class Chat:
    def __init__(
        self, engine: "Engine", conversation: Conversation, options: dict[str, Any], is_interactive: bool
    ) -> None:
        self._engine = engine
        self._conversation = conversation
        self._options = options
        self._unanswered: list[Message] = []  # the last request, if it failed
        self._images: list[Path] = []  # for the next message
        self._is_styled = is_interactive and sys.stdout.isatty()
        self._commands: dict[str, Callable[[str], None]] = {
            "help": lambda _: note(_HELP),
            "clear": self._clear,
            "system": self._system,
            "set": self._set,
            "grammar": self._grammar,
            "image": self._image,
            "retry": self._retry,
            "save": self._save,
            "load": self._load,
        }

    def handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            if command[1] not in self._commands:
                raise InvalidRequestError(
                    f"There is no command /{command[1]}. See /help, or start with a space to send it as text."
                )
            self._commands[command[1]]((command[2] or "").strip())
        elif line.strip():
            turns, self._images = self._conversation.with_question(line, self._images), []
            self._reply(turns)

    def remark(self, text: str) -> None:
        if self._is_styled:
            Console(stderr=True).print(printable(text), style="dim", markup=False, emoji=False, highlight=False)
        else:
            note(text)

    def _reply(self, turns: list[Message]) -> None:
        self._unanswered = turns
        messages, dropped = self._conversation.fit(turns, self._fits)
        response = self._engine.chat(messages, **self._options)
        if dropped:
            self.remark(f"The context is full: dropped the {dropped} oldest messages.")
        pieces = answer_pieces(response)
        try:
            await_first_chunk(response)
            show_markdown(pieces, Console()) if self._is_styled else show_plain(pieces)
        finally:
            response.cancel()
            if response.text or response.finish_reason != "cancelled":
                self._conversation.commit(turns, response.text, dropped)
                self._unanswered = []
        check_constraint_met(response)
        if response.finish_reason == "length":
            self.remark(f"[cut short after {response.usage.completion_tokens} tokens]")
        if self._is_styled:
            self.remark(self._summary(response) + "\n")

    def _fits(self, messages: list[Message]) -> bool:
        limit = self._engine.max_length
        room = min(self._options.get("max_tokens", _REPLY_ROOM), limit // 4)
        try:
            return len(self._engine.encode_chat(messages)) + max(room, 1) <= limit
        except ContextLengthError:
            return False

    def _summary(self, response: Response) -> str:
        usage, rate = response.usage, response.timings.tokens_per_second
        used, limit = usage.prompt_tokens + usage.completion_tokens, self._engine.max_length
        speed = f", {rate:.1f}/s" if rate else ""
        return f"{usage.completion_tokens} tokens{speed}; context {used:,} of {limit:,}"

    def _clear(self, extra: str) -> None:
        if extra:
            raise InvalidRequestError("/clear takes nothing after it. To send this as text, start with a space.")
        self._unanswered, self._images = [], []
        self._conversation.clear()
        self.remark("The conversation is cleared.")

    def _system(self, text: str) -> None:
        if text:
            self._engine.tokenizer.encode(text)
            self._conversation.system = None if text == "off" else text
        self.remark(f"System message: {self._conversation.system or 'none'}")

    def _set(self, arguments: str) -> None:
        if arguments:
            name, *value = re.split(r"[\s=]+", arguments, maxsplit=1)
            name = name.replace("-", "_")
            if name not in _SETTABLE:
                raise InvalidRequestError(f"There is no option {name!r}. Use {', '.join(_SETTABLE)}.")
            options = {**self._options, name: _parse_value(name, "".join(value))}
            self._engine.check_options(**options)
            self._options = {name: value for name, value in options.items() if value is not None}
        settings = {**self._engine.model.defaults, **{k: v for k, v in self._options.items() if k in _SETTABLE}}
        self.remark(", ".join(f"{name}={value!r}" for name, value in settings.items()) or "No options are set.")

    def _grammar(self, name: str) -> None:
        if name:
            self._options["grammar"] = None if name == "off" else read_constraint(_path("grammar", name))
        self.remark("Replies are constrained." if self._options.get("grammar") else "Replies are free.")

    def _image(self, name: str) -> None:
        path = _path("image", name)
        tokens = len(self._engine.encode_chat("?", images=[path])) - len(self._engine.encode_chat("?"))
        self._images.append(path)
        self.remark(f"{path.name} goes with your next message, and takes {tokens:,} tokens.")

    def _retry(self, _: str) -> None:
        self._reply(self._unanswered or self._conversation.without_last_reply())

    def _save(self, name: str) -> None:
        self._conversation.save(_path("save", name))
        self.remark(f"Saved to {name}.")

    def _load(self, name: str) -> None:
        self._conversation.load(_path("load", name))
        self._unanswered = []
        self.remark(
            f"Loaded {len(self._conversation.turns)} messages. System message: {self._conversation.system or 'none'}"
        )


def _parse_value(name: str, text: str) -> Any:
    try:
        value = strict_json.loads(text or "null")
    except ValueError as error:
        if text.startswith(("[", "{", '"')):
            raise InvalidRequestError(f"{text} is not JSON ({error}). Check its brackets and quotes.") from None
        return text
    return text if name == "stop" and isinstance(value, int | float) else value


def _path(command: str, name: str) -> Path:
    if not name:
        raise InvalidRequestError(f"Name a file: /{command} FILE")
    return Path(os.path.expanduser(name.strip("'\"")))  # noqa: PTH111 - Path.expanduser raises on an unknown user
