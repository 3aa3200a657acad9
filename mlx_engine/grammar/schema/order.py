"""Puts a streamed reply's keys in the schema's order.

The mask lets an optional key come late, since forbidding it would lose its value. So once a model passes over
such a key, the rest of that object is held back until it closes.
"""

import json
from dataclasses import dataclass, field

from mlx_engine.grammar.schema.shapes import Array, Object, Shape

_COMMA = ", "


@dataclass
class _Open:
    """An object or array that has not closed. In a union, it may yet be any of several."""

    objects: list[Object] | None  # None in an array
    arrays: list[Array]
    index: int = 0  # of the member or item being written
    keys: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # where each member starts
    in_place: int = 0  # how many members, from the first, will stay where they are

    def inside(self) -> list[Shape]:
        """The shapes of the value being written."""
        if self.objects is None:
            return [each.first[self.index] if self.index < len(each.first) else each.rest for each in self.arrays]
        return [shape for each in self.objects for shape in each.values_of(self.keys[-1])]


class KeyOrder:
    """Takes text that the schema's mask has allowed."""

    def __init__(self, root: Shape) -> None:
        self._root = root
        self._text: list[str] = []
        self._sent = 0
        self._open: list[_Open] = []
        self._in_string = self._is_escaped = False

    def push(self, text: str, final: bool = False) -> str:
        """The text that is now in its final place."""
        for char in text:
            self._text.append(char)
            if self._is_escaped or (self._in_string and char != '"'):
                self._is_escaped = char == "\\" and not self._is_escaped
            else:
                self._read(char)
        waiting = (each.starts[each.in_place] for each in self._open if each.in_place < len(each.starts))
        start, self._sent = self._sent, len(self._text) if final else next(waiting, len(self._text))
        return "".join(self._text[start : self._sent])

    def _read(self, char: str) -> None:
        top = self._open[-1] if self._open else None
        if char == '"':
            self._in_string = not self._in_string
            if top and top.objects is not None and len(top.keys) == top.index:
                self._read_key(top)
        elif char in "{[":
            options = [option for shape in set(top.inside() if top else [self._root]) for option in shape.options]
            objects = [option for option in options if isinstance(option, Object)] if char == "{" else None
            self._open.append(_Open(objects, [option for option in options if isinstance(option, Array)]))
        elif top and char == ",":
            top.index += 1
        elif top and char in "}]":
            self._sort(self._open.pop())

    def _read_key(self, top: _Open) -> None:
        if self._in_string:
            top.starts.append(len(self._text) - 1)
            return
        top.keys.append(key := json.loads("".join(self._text[top.starts[-1] :])))
        top.objects = [each for each in top.objects or () if each.values_of(key)]
        expected = {_rank(key, each) == min(top.index, len(each.members)) for each in top.objects}
        top.in_place += top.in_place == top.index and all(expected)

    def _sort(self, closed: _Open) -> None:
        fitting = [each for each in closed.objects or () if each.required <= set(closed.keys)]
        ranks = [[_rank(key, each) for key in closed.keys] for each in fitting]
        if ranks and all(each != sorted(each) for each in ranks):
            ends = [start - len(_COMMA) for start in closed.starts[1:]] + [len(self._text) - 1]
            members = ["".join(self._text[start:end]) for start, end in zip(closed.starts, ends, strict=True)]
            places = sorted(range(len(members)), key=min(ranks).__getitem__)
            self._text[closed.starts[0] : -1] = _COMMA.join(members[place] for place in places)


def _rank(key: str, shape: Object) -> int:
    return list(shape.members).index(key) if key in shape.members else len(shape.members)
