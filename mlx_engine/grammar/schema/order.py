"""Puts a streamed reply's keys in the schema's order.

The mask lets an optional key come late, since forbidding it would lose its value. So once a model passes over
such a key, the rest of that object is held back until it closes.
"""

from dataclasses import dataclass, field

from mlx_engine.grammar.schema.reader import Container, JsonReader, Phase
from mlx_engine.grammar.schema.shapes import Object, Shape

_COMMA = ", "


@dataclass
class _Members:
    """Of an object that has not closed."""

    keys: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # where each starts in the text
    in_place: int = 0  # how many, from the first, will stay where they are


class KeyOrder:
    """Takes text that the schema's mask has allowed, spaced as json.dumps does."""

    def __init__(self, root: Shape) -> None:
        self._reader = JsonReader(root)
        self._text: list[str] = []
        self._sent = 0
        self._open: list[_Members] = []  # a list's stays empty

    def push(self, text: str, final: bool = False) -> str:
        """The text that is now in its final place."""
        for char in text:
            self._text.append(char)
            self._read(char)
        waiting = (members.starts[members.in_place] for members in self._open if members.in_place < len(members.starts))
        start, self._sent = self._sent, len(self._text) if final else next(waiting, len(self._text))
        return "".join(self._text[start : self._sent])

    def _read(self, char: str) -> None:
        reader = self._reader
        was_in_key, before = reader.phase is Phase.IN_KEY, reader.container
        reader.push(char)
        depth, is_in_key = reader.container.depth if reader.container else 0, reader.phase is Phase.IN_KEY
        if depth > len(self._open):
            self._open.append(_Members())
        elif before and depth < len(self._open):
            self._sort(self._open.pop(), before)
        elif is_in_key and not was_in_key:
            self._open[-1].starts.append(len(self._text) - 1)
        elif reader.container and was_in_key and not is_in_key:
            self._add_key(self._open[-1], reader.container)

    def _add_key(self, members: _Members, container: Container) -> None:
        key, index = container.key, container.index
        members.keys.append(key)
        is_expected = all(_rank(key, shape) == min(index, len(shape.members)) for shape in container.objects or ())
        if is_expected and members.in_place == index:
            members.in_place += 1

    def _sort(self, closed: _Members, container: Container) -> None:
        fitting = [shape for shape in container.objects or () if shape.required <= set(closed.keys)]
        rankings = [[_rank(key, shape) for key in closed.keys] for shape in fitting]
        if rankings and all(ranks != sorted(ranks) for ranks in rankings):
            ends = [start - len(_COMMA) for start in closed.starts[1:]] + [len(self._text) - 1]
            members = ["".join(self._text[start:end]) for start, end in zip(closed.starts, ends, strict=True)]
            places = sorted(range(len(members)), key=min(rankings).__getitem__)
            self._text[closed.starts[0] : -1] = _COMMA.join(members[place] for place in places)


def _rank(key: str, shape: Object) -> int:
    return list(shape.members).index(key) if key in shape.members else len(shape.members)
