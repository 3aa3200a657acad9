"""Finds a rule that can split plain words in so many ways that each character costs more than the last.

No analysis finds all ambiguity, and most of it is harmless. So the parser itself is timed, on made-up words from the
start of each rule and loop. On 350 characters a sound grammar takes milliseconds, and such a one takes seconds.
"""

import contextlib
import random
import string
import time
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.lark import Lark
from mlx_engine.grammar.matcher import Matcher

_CHARACTERS, _FIRST_LOOK = 350, 90
_MOST_MARKS = 30  # of punctuation: a real reply has too few operators or brackets for their ambiguity to matter
_NOTABLE_SECONDS, _MOST_SECONDS, _MOST_SECONDS_IN_ALL = 0.015, 0.15, 0.5  # of CPU time
_ASCII = np.frombuffer((string.ascii_letters + string.digits).encode(), np.uint8)
_BEYOND_ASCII, _SPACE = np.arange(0x80, 0x100), ord(" ")


class Growth(NamedTuple):
    """How the time for a text grows in a grammar's worst rule."""

    rate: float = 0  # in seconds for the square of the length
    slow_rule: str | None = None  # where that is past the limit


def growth(lark: Lark, starts: Mapping[str, str]) -> Growth:
    """`starts` gives the Lark rules to try, each with the name of the user's rule that it is a part of."""
    choices = " | ".join(f'"{start}:" {start}' for start in starts)
    matcher = Matcher.of_bytes(replace(lark, text=f"{lark.as_rule('whole')}\nstart: {choices}"))
    deadline, rate = time.thread_time() + _MOST_SECONDS_IN_ALL, 0.0
    for start, name in starts.items():
        seconds = _time_words(matcher.fork(), f"{start}:")
        if sum(seconds) > _NOTABLE_SECONDS and _keeps_slowing(seconds, 1.2):
            rate = max(rate, sum(seconds) / len(seconds) ** 2)
        if sum(seconds) > _MOST_SECONDS and _keeps_slowing(seconds, 2):
            return Growth(rate, name)
        if time.thread_time() > deadline:
            break
    return Growth(rate)


def _time_words(walker: Matcher, prefix: str) -> list[float]:
    """The seconds that each character takes."""
    chance, clock, marks, byte = random.Random(0), [time.thread_time()], 0, _SPACE
    with contextlib.suppress(GrammarError):  # the text can go no further
        walker.accept_prefix(list(prefix.encode()))
        while len(clock) < _CHARACTERS and marks < _MOST_MARKS and clock[-1] - clock[0] <= _MOST_SECONDS:
            mask = walker.mask()
            letters = _ASCII[mask[_ASCII]].tolist() or _BEYOND_ASCII[mask[_BEYOND_ASCII]].tolist()
            if mask[_SPACE] and byte != _SPACE and (not letters or chance.random() < 1 / 6):
                letters = [_SPACE]
            walker.accept(byte := chance.choice(letters or np.flatnonzero(mask).tolist()))
            marks += not letters
            if byte & 0xC0 != 0x80:
                clock.append(time.thread_time())
                if len(clock) == _FIRST_LOOK and not _keeps_slowing(np.diff(clock).tolist(), 1.2):
                    break
    return np.diff(clock).tolist()


def _keeps_slowing(seconds: list[float], factor: float) -> bool:
    """A grammar that is only large is slow at an even pace."""
    if len(seconds) < 3:
        return False
    early, middle, late = map(median, np.array_split(seconds, 3))
    return bool(late > factor * middle > factor**2 * early)
