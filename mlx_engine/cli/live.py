"""A live view of a running engine, for a terminal or a notebook."""

import threading
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from mlx_engine.stats import Stats, format_size

if TYPE_CHECKING:
    from mlx_engine.engine import Engine

# Neighbours differ in shape as well as colour, so that the bar reads under NO_COLOR.
_SEQUENCE_LOOKS = (("█", "cyan"), ("▓", "magenta"), ("█", "green"), ("▓", "yellow"))


class LiveView:
    """Shows progress, speed and the KV budget on stderr inside a `with`, if that is a terminal or a notebook."""

    def __init__(self, engine: "Engine", total: int, done: int = 0, is_silent: bool = False) -> None:
        self.done = done  # the caller counts finished requests here
        self._engine, self._total = engine, total
        self._started, self._before, self._is_silent = time.monotonic(), engine.stats(), is_silent
        self._closing = ExitStack()
        self._console = Console(stderr=True)

    def __enter__(self) -> Self:
        if self._console.is_jupyter and not self._is_silent:
            self._show_in_notebook()
        elif self._console.is_terminal and not self._is_silent:
            self._closing.enter_context(Live(console=self._console, get_renderable=self._render, redirect_stdout=False))
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.close()

    def _show_in_notebook(self) -> None:
        """rich would need ipywidgets for this."""
        from IPython.display import display

        def picture() -> dict[str, str]:
            return {"text/plain": "\n".join(map(str, self._render().renderables))}

        def redraw() -> None:
            while not has_ended.wait(0.5):
                output.update(picture(), raw=True)

        output, has_ended = display(picture(), raw=True, display_id=True), threading.Event()
        (drawing := threading.Thread(target=redraw, daemon=True)).start()
        for step in (lambda: output.update(picture(), raw=True), drawing.join, has_ended.set):
            self._closing.callback(step)

    def _render(self) -> Group:
        stats = self._engine.stats()
        written = stats.generated_tokens - self._before.generated_tokens
        seconds = max(time.monotonic() - self._started, 1e-3)
        rate = (written or stats.computed_tokens - self._before.computed_tokens) / seconds
        return Group(
            Text(
                f"{self.done:,}/{self._total:,} done, {rate:.1f} tokens/s, {stats.running} running, "
                f"{stats.waiting:,} waiting, {stats.preemptions} preemptions"
            ),
            budget_bar(stats, min(self._console.width, 80)),
            Text(
                f"KV: █▓ {format_size(stats.kv_live_bytes)} live, ░ {format_size(stats.kv_cached_bytes)} cached, "
                f"of {format_size(stats.kv_budget)}",
                "dim",
            ),
        )


def budget_bar(stats: Stats, width: int) -> Text:
    """A segment for each sequence, then the cached prefixes, then what is free."""
    segments = [(size, _SEQUENCE_LOOKS[i % 4]) for i, size in enumerate(stats.kv_sequence_bytes)]
    bar, used = Text(), 0
    for size, (glyph, style) in [*segments, (stats.kv_cached_bytes, ("░", "blue"))]:
        used += size
        bar.append(glyph * max(size > 0, round(width * used / stats.kv_budget) - len(bar)), style)
    bar.append("·" * (width - len(bar)), "dim")
    return bar[:width]
