"""What may still come in a reply: a set of stacks, each one way of reading the text so far.

An ambiguous grammar gives very many stacks. They are held as one graph with shared tails, and equal sets are one
object. So a text that changes nothing, such as one more word in a loop of words, leads back to the same object.
"""

import weakref
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_engine.grammar.gbnf.memo import Memo, Task
from mlx_engine.grammar.gbnf.nodes import Node


class Place(NamedTuple):
    """Stands for the texts, other than the empty one, that finish a node."""

    node: Node
    done: int  # items of a sequence, or turns of a repeat
    has_spare_turns: bool  # a repeat that could end here, and has a limit


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Stacks:
    tops: frozenset[tuple[Place, "Stacks"]]  # each with all that may lie below it
    can_end: bool


_made: "weakref.WeakValueDictionary[Any, Stacks]" = weakref.WeakValueDictionary()


def stacks(tops: dict[Place, Stacks], can_end: bool) -> Stacks:
    key = (frozenset(tops.items()), can_end)
    return _made.get(key) or _made.setdefault(key, Stacks(*key))


END = stacks({}, can_end=True)


def any_of(many: Collection[Stacks]) -> Task[Stacks]:
    return next(iter(many)) if len(many) == 1 else (yield union, frozenset(many))


def union(memo: Memo, many: frozenset[Stacks]) -> Task[Stacks]:
    belows = defaultdict(set)
    for each in many:
        memo.spend(1 + len(each.tops) // 4)
        for place, below in each.tops:
            belows[place].add(below)
    memo.spend(len(belows))
    tops, counts = {}, defaultdict(list)
    for place, below_it in belows.items():
        tops[place] = yield from any_of(below_it)
        if place.has_spare_turns:
            counts[place.node].append(place)
    # A repeat with more turns to spare matches all that one with fewer does.
    for places in counts.values():
        roomiest, *others = sorted(places, key=lambda place: place.done)
        covered = tops[roomiest]
        for place in others:
            wider = yield from any_of({covered, tops.pop(place)})
            if wider is not covered:
                tops[place] = covered = wider
    return stacks(tops, any(each.can_end for each in many))


def onto(memo: Memo, upper: Stacks, below: Stacks) -> Task[Stacks]:
    """A text of `upper`, and then one of `below`."""
    if upper is END or below is END:
        return below if upper is END else upper
    memo.spend(len(upper.tops))
    tops = {}
    for place, middle in upper.tops:
        tops[place] = below if middle is END else (yield onto, middle, below)
    joined = stacks(tops, can_end=False)
    return (yield from any_of({joined, below})) if upper.can_end else joined
