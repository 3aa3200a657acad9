"""The work that a constraint needs between two tokens. It runs on a helper thread, since it can take seconds.

The worker waits a moment for it. If it is not done by then, its reply sits out passes and the others go on.
"""

import time
from collections.abc import Callable
from concurrent import futures
from typing import Generic, TypeVar

from mlx_engine.errors import GrammarError, SlowGrammarError
from mlx_engine.grammar.matcher import Mask, Matcher

T = TypeVar("T")

PATIENCE_SECONDS = 0.02
_QUICK_SECONDS = 0.002
_SLOW_IN_A_ROW = 3  # after which the worker does not wait at all
_MOST_SECONDS, _TIMED_JOBS = 10, 20  # an ambiguous grammar's masks get slower with every token, without end


class Helper(Generic[T]):
    """Runs one reply's jobs, one at a time."""

    def __init__(self, pool: futures.Executor) -> None:
        self._pool = pool
        self._seconds = [0.0] * _TIMED_JOBS  # of CPU time, for each of the last jobs
        self.job: futures.Future[T] | None = None

    @property
    def is_slow(self) -> bool:
        return min(self._seconds[-_SLOW_IN_A_ROW:]) > _QUICK_SECONDS

    def start(self, work: Callable[[], T]) -> bool:
        """Whether it was done within a moment."""

        def timed() -> T:
            started = time.thread_time()
            result = work()
            self._seconds = [*self._seconds[1:], time.thread_time() - started]
            return result

        if sum(self._seconds) > _MOST_SECONDS:
            raise SlowGrammarError.since(
                f"The grammar takes over the limit of {_MOST_SECONDS} s for {_TIMED_JOBS} tokens"
            )
        patience = 0 if self.is_slow else PATIENCE_SECONDS
        self.job = self._pool.submit(timed)
        return _is_done_within(self.job, patience)

    def masks_after(self, matcher: Matcher, guesses: list[int]) -> list[Mask]:
        """The mask after each guess, for as many as are ready within a moment."""
        masks: list[Mask] = []
        walker, left = matcher.fork(), guesses[::-1]

        def walk() -> None:
            try:
                while True:
                    walker.accept(left.pop())
                    masks.append(walker.mask())
            except (IndexError, GrammarError):  # the second is an error only if the reply really gets there
                return

        _is_done_within(self._pool.submit(walk), PATIENCE_SECONDS)
        left.clear()
        return masks[:]


def _is_done_within(job: "futures.Future[T]", seconds: float) -> bool:
    try:
        job.exception(seconds)
    except TimeoutError:
        return False
    return True
