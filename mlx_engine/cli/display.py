"""Shows a reply as it arrives: a bar while the prompt is read, then plain text or Markdown."""

import contextlib
import sys
import termios
import time
from collections.abc import Iterable, Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.segment import Segment, Segments

from mlx_engine.cli.terminal import printable
from mlx_engine.response import Response

_REDRAW_SECONDS = 0.1  # drawing competes with the worker for the interpreter
# Rich would hide HTML, images and link definitions, and a reply's <div> or <think> is part of the answer.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable(["image", "reference"])


def await_first_chunk(response: Response) -> None:
    if not sys.stderr.isatty() or response.wait(0.7, first_chunk=True):
        return
    columns = ("Reading the prompt", BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=response.prefill_progress[1])
        while not response.wait(_REDRAW_SECONDS, first_chunk=True):
            bar.update(task, completed=response.prefill_progress[0], refresh=True)


def answer_pieces(response: Response) -> Iterator[str]:
    """The answer's text. Any reasoning, which comes first, goes to stderr, dimmed."""
    console, is_reasoning = Console(stderr=True), False
    for chunk in response:
        if chunk.reasoning:
            is_reasoning = True
            console.out(printable(chunk.reasoning), style="dim", end="", highlight=False)
        if chunk.text:
            if is_reasoning:
                console.out("\n")
                is_reasoning = False
            yield chunk.text
    if is_reasoning:
        console.out()


def show_plain(pieces: Iterable[str], exact: bool = False) -> None:
    last = ""
    try:
        for piece in filter(None, pieces):
            print(last := piece if exact else printable(piece), end="", flush=True)
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def show_markdown(pieces: Iterable[str], console: Console) -> None:
    """Prints each finished block once and redraws only the last, so a long reply scrolls normally."""
    pieces = iter(pieces)
    pending, drawn_at = printable(next(pieces, "")), 0.0  # before Live takes the screen: reasoning may come first
    try:
        with _without_echo(), Live(console=console, transient=True, auto_refresh=False) as live:
            for piece in pieces:
                pending += printable(piece)
                if time.monotonic() - drawn_at < _REDRAW_SECONDS:
                    continue
                finished, pending = split_finished_blocks(pending)
                live.update(_tail(pending, console))
                if finished.strip():
                    console.print(_markdown(finished), "")
                live.refresh()
                drawn_at = time.monotonic()
    finally:
        console.print(_markdown(pending))


@contextlib.contextmanager
def _without_echo() -> Iterator[None]:
    """An echoed ^C or Enter would move the cursor, and the next redraw would leave a line behind."""
    with contextlib.ExitStack() as restore:
        if sys.stdin.isatty():
            settings = termios.tcgetattr(sys.stdin)
            restore.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, list(settings))
            settings[3] &= ~termios.ECHO
            termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)
        yield


def split_finished_blocks(text: str) -> tuple[str, str]:
    # Only whole lines count: half of one can look like the start of another kind of block.
    lines = text.split("\n")
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
    cut = starts[-1] if len(starts) > 1 else 0
    return "\n".join(lines[:cut]), "\n".join(lines[cut:])


def _tail(text: str, console: Console) -> Segments:
    lines = console.render_lines(_markdown(text), pad=False)[-max(1, console.height - 2) :]
    return Segments([segment for line in lines for segment in (*line, Segment.line())][:-1])


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _PARSER.parse(text)
    for token in markdown.parsed:
        _keep_as_written(token)
    return markdown


def _keep_as_written(token: Token) -> None:
    token.content = printable(token.content)  # an entity such as &#13; is decoded by the parser
    if token.type == "softbreak":
        token.type = "hardbreak"  # a poem keeps its lines
    for child in token.children or ():
        _keep_as_written(child)
