"""Runs every token of a vocabulary through a state machine at once, a byte at a time, with shared starts run once."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

State = TypeVar("State")

_DEAD, _UNKNOWN = 0, -1


class Table(Generic[State]):
    """The part of a machine that has been needed so far. A state is known by where its row of 256 entries starts."""

    def __init__(self, moves: Callable[[State], Sequence[tuple[int, State]]]) -> None:
        """A move's bytes are a bit mask."""
        self._moves = moves
        self._rows: dict[State, int] = {}
        self._states: list[State] = []
        self._entries = np.full(256, _DEAD, np.int32)

    def row(self, state: State) -> int:
        if state not in self._rows:
            self._states.append(state)
            self._rows[state] = 256 * len(self._states)
            if len(self._entries) == self._rows[state]:
                more = np.full(256 * (1 + len(self._states) // 2), _UNKNOWN, np.int32)
                self._entries = np.append(self._entries, more)
        return self._rows[state]

    def after(self, entries: NDArray[np.int32]) -> NDArray[np.int32]:
        """The row that each leads to. An entry is a row plus a byte."""
        found = self._entries.take(entries, mode="clip")
        if found.min() != _UNKNOWN:
            return found
        for index in np.flatnonzero(np.bincount(entries[found == _UNKNOWN] >> 8)).tolist():
            ways = self._moves(self._states[index - 1])
            targets = np.array([_DEAD, *(self.row(target) for _, target in ways)])
            self._entries[256 * index : 256 * index + 256] = targets[_way_of_each_byte(*(some for some, _ in ways))]
        return self._entries.take(entries, mode="clip")


class Trie:
    """Its nodes are numbered level by level, so that the children of a run of nodes are a run too."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        lengths = np.array([len(token) for token in tokens])
        data, starts = np.frombuffer(b"".join(tokens), np.uint8), np.cumsum(lengths) - lengths
        self._ends = np.zeros(len(tokens), np.intp)  # the node of each token
        levels, longer = [np.array([-1])], np.flatnonzero(lengths)
        while len(longer):
            depth = len(levels) - 1
            level, index = np.unique(self._ends[longer] * 256 + data[starts[longer] + depth], return_inverse=True)
            self._ends[longer] = sum(map(len, levels)) + index
            levels, longer = [*levels, level], longer[lengths[longer] > depth + 1]
        self.depth, edges = len(levels) - 1, np.concatenate(levels)
        self._parents, self._bytes = edges >> 8, edges.astype(np.uint8)
        self._first_children = np.searchsorted(self._parents, np.arange(len(edges) + 1)).astype(np.int32)

    def allowed(self, start: State, table: Table[State]) -> NDArray[np.bool_]:
        """True for each token, other than an empty one, that has a way from `start`."""
        reached = np.zeros(len(self._parents), np.int32)
        reached[0], first, end = table.row(start), 0, 1
        while (first := self._first_children[first]) < (end := self._first_children[end]):
            rows = reached.take(self._parents[first:end], mode="clip")
            reached[first:end] = level = table.after(rows + self._bytes[first:end])
            if not (is_alive := level != _DEAD).any():
                break
            first, end = first + is_alive.argmax(), end - is_alive[::-1].argmax()
        reached[0] = _DEAD
        return np.take(reached != _DEAD, self._ends, mode="clip")


@lru_cache(maxsize=1024)
def _way_of_each_byte(*ways: int) -> NDArray[np.intp]:
    """Counted from 1."""
    found = np.zeros(256, np.intp)
    for number, members in enumerate(ways, 1):
        found[np.unpackbits(np.frombuffer((members % 2**256).to_bytes(32), np.uint8))[::-1] > 0] = number
    return found
