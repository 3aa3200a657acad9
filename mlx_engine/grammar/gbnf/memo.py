"""Runs functions that call each other to any depth, remembers their results, and limits their work."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar, cast

from mlx_engine.errors import SlowGrammarError

T = TypeVar("T")
Call = tuple[Any, ...]  # a function, and its arguments after the memo
Task = Generator[Call, Any, T]  # it yields each call that it needs, and is sent the result

MOST_STEPS = 500_000  # for one token: about a second, and 100 MB
_STEPS_REMEMBERED = 250_000
_STEPS_KEPT_WHEN_IDLE, _IDLE_SECONDS = 25_000, 5  # a server keeps many grammars that it may never use again
_STEPS_IN_A_TURN = 250  # with the GIL, after which the worker and the server get theirs

_large: "weakref.WeakSet[Memo]" = weakref.WeakSet()
_large_lock = threading.Lock()


class Memo:
    """Work is counted in steps, so that a limit is the same on every machine."""

    def __init__(self, extra_steps: int) -> None:
        """`extra_steps` are added to the usual limit, and to what is remembered."""
        self.extra_steps = extra_steps
        self.lock = threading.RLock()
        self.steps = 0
        self._results: dict[Call, Any] = {}
        self._limit = self._end_of_turn = self._forgot_at = 0
        self._used_at = 0.0

    @contextlib.contextmanager
    def working(self, steps: int | None = None) -> Iterator[None]:
        """Every `run` must be within this, which raises SlowGrammarError once the steps are used."""
        with self.lock:
            self._limit = self.steps + (MOST_STEPS + self.extra_steps if steps is None else steps)
            self._end_of_turn = self.steps + _STEPS_IN_A_TURN
            try:
                yield
            finally:
                self._tidy()

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self._end_of_turn:
            if self.steps > self._limit:
                most = MOST_STEPS + self.extra_steps
                raise SlowGrammarError.since(f"The grammar takes over its limit of {most:,} steps for a token")
            self._end_of_turn = self.steps + _STEPS_IN_A_TURN
            time.sleep(0)

    def kept(self, make: Callable[[Any], T]) -> T:
        """What it makes of this memo, until all is forgotten."""
        results = self._results
        return cast(T, results.get((make,)) or results.setdefault((make,), make(self)))

    def run(self, *call: Any) -> Any:
        results, running = self._results, []
        while True:
            if (result := results.get(call)) is None:
                running.append((call, call[0](self, *call[1:])))
            while running:
                self.spend(1)
                try:
                    call = running[-1][1].send(result)
                    break
                except StopIteration as end:
                    result = results[running.pop()[0]] = end.value
            else:
                return result

    def _tidy(self) -> None:
        """Forgets all once there is too much. A memo that becomes large makes the idle large ones forget."""
        remembered, self._used_at = self.steps - self._forgot_at, time.monotonic()
        with _large_lock:
            if remembered > _STEPS_REMEMBERED + self.extra_steps:
                self._forget()
            elif remembered > _STEPS_KEPT_WHEN_IDLE and self not in _large:
                for idle in [other for other in _large if other._used_at < self._used_at - _IDLE_SECONDS]:
                    idle._forget()
                _large.add(self)

    def _forget(self) -> None:
        self._results, self._forgot_at = {}, self.steps
        _large.discard(self)
