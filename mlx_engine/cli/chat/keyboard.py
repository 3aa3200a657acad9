"""Reads what is typed, with history and completion."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from mlx_engine.cli.chat.commands import COMMANDS, SETTABLE
from mlx_engine.cli.flags import known_models

# Around a message of several lines, as in Ollama.
_OPEN_QUOTES = re.compile(r'(/(set )?system )?"""(?!.*""").*', re.DOTALL)
_QUOTED = re.compile(r'"""(?=.*\n)((?:(?!""").)*)"""', re.DOTALL)
_WORDS: dict[str, Callable[[], Iterable[str]]] = {
    "set": lambda: SETTABLE,
    "model": known_models,
    "copy": lambda: ["code"],
}


class CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        if not (text := document.text_before_cursor).startswith("/"):
            return
        name, has_space, rest = text[1:].partition(" ")
        if not has_space:
            matches = (each for each in COMMANDS if each.startswith(name))
            yield from (Completion(each, -len(name), display_meta=COMMANDS[each].help) for each in matches)
        elif name in _WORDS:
            yield from (Completion(word, -len(rest)) for word in _WORDS[name]() if word.startswith(rest))
        elif name in COMMANDS and "FILE" in COMMANDS[name].usage:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest.lstrip("'\"")), complete_event)


def typed_lines(earlier: Iterable[str]) -> Iterator[str]:
    """`earlier` are for the Up key, the newest first."""
    keys = KeyBindings()
    is_in_quotes = Condition(lambda: bool(_OPEN_QUOTES.fullmatch(prompt.default_buffer.text)))
    for bind in (keys.add("escape", "enter"), keys.add("enter", filter=is_in_quotes)):
        bind(lambda event: event.current_buffer.insert_text("\n"))
    prompt: PromptSession[str] = PromptSession(
        "> ",
        key_bindings=keys,
        history=InMemoryHistory(list(earlier)[::-1]),
        completer=CommandCompleter(),
        complete_while_typing=False,
        reserve_space_for_menu=6,
        output=create_output(sys.stderr),
    )
    while True:
        try:
            yield _unquoted(prompt.prompt(prompt_continuation="  "))
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _unquoted(text: str) -> str:
    if not (found := _QUOTED.fullmatch(text)):
        return text
    message = found[1].strip("\n")
    return " " * message.startswith("/") + message  # so that it is no command
