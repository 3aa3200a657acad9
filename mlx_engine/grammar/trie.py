"""Runs every token of a vocabulary through a state machine at once, a byte at a time, with shared starts run once."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

State = TypeVar("State")

_DEAD, _UNKNOWN = 0, -1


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

    def allowed(self, start: State, moves: Callable[[State], Sequence[tuple[int, State]]]) -> NDArray[np.bool_]:
        """True for each token, other than an empty one, that has a way. A move's bytes are a bit mask."""
        # Each state has a row of the table, with an entry for each byte. It is known by where its row starts.
        rows, states = {start: 256}, [start, start]
        table = np.repeat(np.array([_DEAD, _UNKNOWN], np.int32), 256)
        reached = np.zeros(len(self._parents), np.int32)
        reached[0], first, end = rows[start], 0, 1
        while (first := self._first_children[first]) < (end := self._first_children[end]):
            if len(table) < 256 * len(states):
                table = np.append(table, np.full(384 * len(states) - len(table), _UNKNOWN, np.int32))
            entries = reached.take(self._parents[first:end], mode="clip") + self._bytes[first:end]
            if (level := table.take(entries, mode="clip")).min() == _UNKNOWN:
                for index in np.flatnonzero(np.bincount(entries[level == _UNKNOWN] >> 8)).tolist():
                    ways = moves(states[index])
                    for _, target in ways:
                        if target not in rows:
                            rows[target] = 256 * len(states)
                            states.append(target)
                    targets = np.array([_DEAD, *(rows[target] for _, target in ways)])
                    table[256 * index : 256 * index + 256] = targets[_way_of_each_byte(*(some for some, _ in ways))]
                level = table.take(entries, mode="clip")
            reached[first:end], is_alive = level, level != _DEAD
            if not is_alive.any():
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
