"""The expressions of a grammar. Equal expressions are one object, so they compare and hash at once."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from mlx_engine.errors import GrammarError

MAX_CODE_POINT = 0x10FFFF
MAX_REPEATS = 100_000  # the product of nested counts
_WIDEST_FLATTENED = 100  # keeps a chain of choices linear

Kind = Literal["chars", "bytes", "token", "rule", "sequence", "choice", "repeat"]
Ranges = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Node:
    """`value` is the ranges of chars, a bit mask of bytes, the (id or name, negated) of a token, the name of a rule,
    or the (least, most) of a repeat, where None is no limit."""

    kind: Kind
    items: tuple["Node", ...]
    value: Any
    is_regular: bool  # made of characters alone
    depth: int
    size: int  # written out in full
    repeats: int

    def __repr__(self) -> str:
        return f"<{self.kind} {self.value}>"  # the default would write shared parts out in full


_made: "weakref.WeakValueDictionary[Any, Node]" = weakref.WeakValueDictionary()


def copies(least: int, most: int | None) -> int:
    """How many of its item a repeat has when it is written out."""
    return max(most or least, 1)


def _node(kind: Kind, items: tuple[Node, ...] = (), value: Any = None) -> Node:
    if (known := _made.get((kind, items, value))) is not None:
        return known
    count = copies(*value) if kind == "repeat" else 1
    repeats = count * max((item.repeats for item in items), default=1)
    if repeats > MAX_REPEATS:
        raise GrammarError(f"Repetition counts multiply to over the limit of {MAX_REPEATS:,}. Use * or +.")
    is_regular = kind not in ("token", "rule") and all(item.is_regular for item in items)
    depth = 1 + max((item.depth for item in items), default=0)
    node = Node(kind, items, value, is_regular, depth, 1 + sum(item.size for item in items), repeats)
    return _made.setdefault((kind, items, value), node)


EMPTY = _node("sequence")
NOTHING = _node("choice")


def chars(ranges: Iterable[tuple[int, int]], negated: bool = False) -> Node:
    """One character from inclusive ranges. Surrogates are left out: UTF-8 cannot hold them."""
    kept = ranges if negated else _gaps(ranges)
    normal = _gaps([*kept, (0xD800, 0xDFFF)])
    return _node("chars", value=normal) if normal else NOTHING


def _gaps(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low <= min(high, MAX_CODE_POINT):
            if low > start:
                gaps.append((start, low - 1))
            start = max(start, high + 1)
    return (*gaps, (start, MAX_CODE_POINT)) if start <= MAX_CODE_POINT else tuple(gaps)


def literal(code_points: Iterable[int]) -> Node:
    return sequence(_made.get(("chars", (), ((code, code),))) or chars([(code, code)]) for code in code_points)


def one_byte(members: int) -> Node:
    return _node("bytes", value=members)


def token(id_or_name: int | str, negated: bool) -> Node:
    return _node("token", value=(id_or_name, negated))


def rule(name: str) -> Node:
    return _node("rule", value=name)


def sequence(items: Iterable[Node]) -> Node:
    kept = tuple(item for item in items if item is not EMPTY)
    if NOTHING in kept:
        return NOTHING
    return kept[0] if len(kept) == 1 else _node("sequence", kept)


def choice(items: Iterable[Node]) -> Node:
    # Flat, with one class for all single characters: llguidance panics on overlapping classes in nested choices.
    flat: list[Node] = []
    for item in items:
        flat += item.items if item.kind == "choice" and len(item.items) <= _WIDEST_FLATTENED else (item,)
    merged = chars(span for item in flat if item.kind == "chars" for span in item.value)
    kept = tuple(dict.fromkeys(merged if item.kind == "chars" else item for item in flat))
    return kept[0] if len(kept) == 1 else _node("choice", kept)


def repeat(item: Node, least: int, most: int | None) -> Node:
    if most == 0 or item is EMPTY or (item is NOTHING and least == 0):
        return EMPTY
    if item.kind == "repeat" and item.value[0] <= 1:
        # Every total between the bounds is possible, so one count does, and is not ambiguous as two are.
        return repeat(item.items[0], least * item.value[0], most and item.value[1] and most * item.value[1])
    return item if item is NOTHING or least == most == 1 else _node("repeat", (item,), (least, most))


def rebuild(node: Node, items: Iterable[Node]) -> Node:
    """A sequence, choice or repeat like `node`, of other items."""
    if node.kind == "repeat":
        return repeat(next(iter(items)), *node.value)
    return sequence(items) if node.kind == "sequence" else choice(items)


def walk(roots: Iterable[Node], children: Callable[[Node], Iterable[Node]] = lambda n: n.items) -> Iterator[Node]:
    """Each node that can be reached, once. Not recursive, since rules can chain thousands deep."""
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for child in children(node):
            if child not in seen:
                seen.add(child)
                pending.append(child)
