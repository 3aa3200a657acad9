import io
import re

from rich.console import Console

from mlx_engine.cli import display


def shown(text):
    console = Console(file=io.StringIO(), width=60)
    display.show_markdown(text, console)
    return re.sub(r"\n\s*\n", "\n", console.file.getvalue())


def test_markdown_is_rendered_but_nothing_else_is_interpreted_or_hidden():
    screen = shown("**bold** [red]x[/red] :smile: \x1b[2J \x9b &#27; &#13;\n<think>a</think>\n\n[1]: source")
    for part in ("bold [red]x[/red] :smile: ␛[2J \\x9b", "\n<think>a</think>", "[1]: source"):
        assert part in screen
    assert not set("\x1b\x9b\r*") & set(screen)


def test_drawing_block_by_block_shows_the_same_as_all_at_once(monkeypatch):
    text = "# Title\n\nOne\ntwo\n\n```py\na = 1\n\nb = 2\n```\n\n1. x\n\n2. y\n\n| a |\n|---|\n| b |\n\nEnd"
    monkeypatch.setattr(display, "_REDRAW_SECONDS", 1e12)
    at_once = shown(text)
    monkeypatch.setattr(display, "_REDRAW_SECONDS", 0)
    assert shown(text) == at_once
