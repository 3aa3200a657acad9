"""Makes parsed GBNF ready to match: as a regular expression for llguidance if it is small, or else for our machine."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import takewhile

from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.rules import Rules, check, inlined
from mlx_engine.grammar.gbnf.source import Gbnf
from mlx_engine.grammar.lark import NO_FORCING, Lark

_LARGEST_LEXED = 500  # where a larger expression is ambiguous, llguidance can take gigabytes
_MOST_BRANCHINGS = 8
_LARGEST_OPENED = 100


def translate(rules: Rules) -> Lark | Gbnf:
    check(rules)
    root = (rules := inlined(rules))["root"]
    return as_terminal(root) if root.is_regular and root.size <= _LARGEST_LEXED else Gbnf(_with_shared_starts(rules))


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


def _with_shared_starts(rules: Rules) -> Rules:
    """Rewrites A B | A C as A (B | C), so that a list of ten thousand names is not as many stacks."""

    @cache
    def rewrite(node: Node) -> Node:
        items = list(map(rewrite, node.items))
        if node.kind == "choice":
            return nodes.choice(_branches([_parts(item) for item in items], 0, _MOST_BRANCHINGS))
        return nodes.rebuild(node, items) if items else node

    return {name: rewrite(body) for name, body in rules.items()}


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
