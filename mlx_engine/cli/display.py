"""Shows a reply as it arrives: a bar while the prompt is read, then plain text or Markdown."""

import contextlib
import sys
import termios
import time
from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.segment import Segment, Segments
from rich.text import Text

from mlx_engine.cli.markdown import Styler
from mlx_engine.cli.terminal import printable
from mlx_engine.response.response import Response

_REDRAW_SECONDS = 0.1  # drawing competes with the worker for the interpreter


def await_first_chunk(response: Response) -> None:
    if not sys.stderr.isatty() or response.wait(0.7, first_chunk=True):
        return
    columns = ("Reading the prompt", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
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
    """Prints each finished line once and redraws only the last, so a long reply scrolls normally."""
    pieces, styler = iter(pieces), Styler()
    pending, drawn_at = printable(next(pieces, "")), 0.0  # before Live takes the screen: reasoning may come first

    def print_lines(lines: list[str]) -> None:
        for line in lines:
            console.print(_laid_out(styler.style(line), console), crop=False)
            styler.finish(line)

    try:
        with _without_echo(), Live(console=console, transient=True, auto_refresh=False) as live:
            for piece in pieces:
                pending += printable(piece)
                if time.monotonic() - drawn_at >= _REDRAW_SECONDS:
                    *finished, pending = pending.split("\n")
                    live.update("")
                    print_lines(finished)
                    live.update(_tail(styler.style(pending), console), refresh=True)
                    drawn_at = time.monotonic()
    finally:
        print_lines(pending.removesuffix("\n").split("\n") if pending else [])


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


def _laid_out(line: Text, console: Console) -> Segments:
    """Prose breaks between words. All else is left for the terminal to wrap, which a copy then undoes."""
    is_whole = line.no_wrap or any(cell_len(word) > console.width for word in line.plain.split())
    rows = [line] if is_whole else line.wrap(console, console.width)
    return Segments([segment for row in rows for segment in (*_segments(row, console), Segment.line())])


def _tail(line: Text, console: Console) -> Segments:
    rows = line.wrap(console, console.width, overflow="fold", no_wrap=False)[-max(1, console.height - 2) :]
    return Segments([segment for row in rows for segment in (*_segments(row, console), Segment.line())][:-1])


def _segments(text: Text, console: Console) -> Iterable[Segment]:
    return Segment.apply_style(text.render(console), console.get_style(text.style, default=""))
