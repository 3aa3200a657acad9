"""Makes GBNF ready to match: as a regular expression for llguidance where that is safe, or else for our machine."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby, takewhile

from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.rules import Rules, check, inlined
from mlx_engine.grammar.gbnf.source import Gbnf
from mlx_engine.grammar.lark import NO_FORCING, Lark

_MOST_LEXED_TURNS, _LONGEST_LEXED = 500, 10_000
_TURNS_OF_A_PLAIN_COUNT = 30  # at most, for one that has no repeat within it
_MOST_BRANCHINGS = 8
_LARGEST_OPENED = 100


def translate(rules: Rules) -> Lark | Gbnf:
    check(rules)
    root = (rules := inlined(rules))["root"]
    return as_terminal(root) if root.is_regular and _suits_lexer(root) else Gbnf(_with_fewer_stacks(rules))


def _suits_lexer(root: Node) -> bool:
    """llguidance is fast on a list of any length. But with many turns under way at once, it can take gigabytes."""

    @cache
    def measure(node: Node) -> tuple[int, int]:
        """The turns and the characters along its longest way."""
        if not node.items:
            return 0, node.kind == "chars"
        turns, lengths = zip(*map(measure, node.items), strict=True)
        if node.kind == "repeat":
            count = nodes.copies(*node.value)
            return count * turns[0] or min(count, _TURNS_OF_A_PLAIN_COUNT), lengths[0]
        if node.kind == "choice":
            return max(turns) + (nodes.EMPTY in node.items), max(lengths)
        return sum(turns), sum(lengths)

    turns, length = measure(root)
    return turns <= _MOST_LEXED_TURNS and length <= _LONGEST_LEXED


def as_terminal(root: Node) -> Lark:
    """All names are generated, and every character is an escape."""
    names = {node: f"T{index}" for index, node in enumerate(nodes.walk([root]))}
    lines = (f"{name}: {_body(node, [names[item] for item in node.items])}" for node, name in names.items())
    return Lark("\n".join([NO_FORCING, f"start: {names[root]}", *lines]))


def _body(node: Node, parts: list[str]) -> str:
    if node.kind == "chars":
        return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.value) + "]/"
    if node.kind == "repeat":
        least, most = node.value
        return f"{parts[0]}{{{least},{'' if most is None else most}}}"
    return (" | " if node.kind == "choice" else " ").join(parts) or '""'


def _with_fewer_stacks(rules: Rules) -> Rules:
    """Rewrites A B | A C as A (B | C), for lists of thousands of names, and A? A? as A{0,2}."""

    @cache
    def rewrite(node: Node) -> Node:
        items = list(map(rewrite, node.items))
        if node.kind == "choice":
            return nodes.choice(_branches([_parts(item) for item in items], 0, _MOST_BRANCHINGS))
        if node.kind == "sequence":
            return nodes.sequence(part for item, run in groupby(items) for part in _as_count(item, len(list(run))))
        return nodes.rebuild(node, items) if items else node

    return {name: rewrite(body) for name, body in rules.items()}


def _as_count(item: Node, count: int) -> list[Node]:
    can_merge = item.kind == "repeat" and count * item.repeats <= nodes.MAX_REPEATS
    return [nodes.repeat(item, count, count)] if can_merge else [item] * count


def _parts(node: Node) -> tuple[Node, ...]:
    if node.kind != "sequence":
        return (node,)
    opens_up = node.items and node.items[0].size <= _LARGEST_OPENED
    return (*_parts(node.items[0]), *node.items[1:]) if opens_up else node.items


def _branches(alternatives: list[tuple[Node, ...]], done: int, branchings: int) -> Iterator[Node]:
    """Of what follows the first `done` parts."""
    by_next = defaultdict(list)
    for parts in alternatives:
        by_next[parts[done : done + 1]].append(parts[done:])
    for alike in by_next.values():
        if len(alike) == 1 or not branchings:
            yield from map(nodes.sequence, alike)
        else:
            shared = [first for first, *_ in takewhile(lambda column: len(set(column)) == 1, zip(*alike, strict=False))]
            yield nodes.sequence([*shared, nodes.choice(_branches(alike, len(shared), branchings - 1))])
