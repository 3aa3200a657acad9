"""Finds where the end of a text has occurred in it before."""

from collections.abc import Iterable


class SuffixIndex:
    """A suffix automaton: each added token costs constant time on average, however long the text is."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens: list[int] = []
        # For each state: its transitions, the state of its next shorter suffixes, the length of its
        # longest text, and where that text first ended.
        self._moves: list[dict[int, int]] = [{}]
        self._links = [-1]
        self._lengths = [0]
        self._ends = [0]
        self._last = 0
        for token in tokens:
            self.add(token)

    def longest_match(self) -> tuple[int, int]:
        """The length of the longest suffix that occurs earlier, and where that occurrence ends."""
        state = max(self._links[self._last], 0)
        return self._lengths[state], self._ends[state]

    def continuation(self, count: int) -> list[int]:
        """What followed the longest match. Where that reaches the end, the text is taken to repeat."""
        length, end = self.longest_match()
        period = len(self.tokens) - end
        return [self.tokens[end + index % period] for index in range(count)] if length else []

    def add(self, token: int) -> None:
        moves, links, lengths = self._moves, self._links, self._lengths
        self.tokens.append(token)
        state, self._last = self._last, self._new({}, 0, len(self.tokens), len(self.tokens))
        while state >= 0 and token not in moves[state]:
            moves[state][token] = self._last
            state = links[state]
        if state < 0:
            return
        target = moves[state][token]
        if lengths[target] > lengths[state] + 1:
            clone = self._new(moves[target].copy(), links[target], lengths[state] + 1, self._ends[target])
            while state >= 0 and moves[state].get(token) == target:
                moves[state][token] = clone
                state = links[state]
            links[target] = target = clone
        links[self._last] = target

    def _new(self, moves: dict[int, int], link: int, length: int, end: int) -> int:
        self._moves.append(moves)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._links) - 1
