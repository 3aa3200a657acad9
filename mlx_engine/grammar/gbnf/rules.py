"""Checks that a grammar's rules can finish, and makes as many of them regular as it can."""

import contextlib
import graphlib
from collections.abc import Callable, Mapping
from functools import cache

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import EMPTY, NOTHING, Node

Rules = Mapping[str, Node]
Children = Callable[[Node], tuple[Node, ...]]

# A rule past these stays a rule, which keeps every recursion over an expression shallow and short.
_DEEPEST_INLINED = 60
_LARGEST_INLINED = 10_000
_LARGEST_SEEN_THROUGH, _MOST_TAIL_CALLS = 100, 3


def simplify(rules: Rules, untangle: bool) -> dict[str, Node]:
    """The same language, with tail recursion as loops and regular rules written into their users."""
    _check(rules)
    result = {name: _without_tail_calls(name, rules, untangle) for name in rules}
    regular: dict[str, Node] = {}

    @cache
    def inline(node: Node) -> Node:
        if node.kind == "rule":
            return regular.get(node.value, node)
        return node if node.is_regular or not node.items else nodes.rebuild(node, map(inline, node.items))

    order = graphlib.TopologicalSorter({name: _names(body) for name, body in result.items()})
    with contextlib.suppress(graphlib.CycleError):  # it still gives every rule that leads to no cycle
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            body = inline(result[name])
            if body.is_regular and body.depth <= _DEEPEST_INLINED and body.size <= _LARGEST_INLINED:
                regular[name] = body
        order.done(*ready)
    return {name: inline(body) for name, body in result.items()}


def derivable(every: list[Node], children: Children, by_leaves: bool) -> set[Node]:
    """The nodes that can match the empty text or, `by_leaves`, any text at all."""
    parents, missing, found = nodes.parents(every, lambda node: set(children(node))), {}, set()
    for node in every:
        if node.kind in ("chars", "token"):
            missing[node] = 0 if by_leaves else 1
        elif node.kind == "repeat":
            missing[node] = min(node.value[0], 1)
        else:
            missing[node] = 1 if node.kind == "choice" else len(set(children(node)))
    ready = [node for node in every if not missing[node]]
    while ready:
        found.add(node := ready.pop())
        for parent in parents[node]:
            missing[parent] -= 1
            if missing[parent] == 0:
                ready.append(parent)
    return found


def leading(node: Node, children: tuple[Node, ...], nullable: set[Node]) -> tuple[Node, ...]:
    """The children with which a match of `node` can begin."""
    if node.kind != "sequence":
        return children
    return children[: 1 + next((i for i, child in enumerate(children) if child not in nullable), len(children))]


def expansion(rules: Rules) -> Children:
    return lambda node: (rules[node.value],) if node.kind == "rule" else node.items


def unfinishable(rules: Rules, start: str) -> str | None:
    """A rule that can be reached from `start` and matches no text."""
    children = expansion(rules)
    every = list(nodes.walk([nodes.rule(start)], children))
    finishing = derivable(every, children, by_leaves=True)
    return next((node.value for node in reversed(every) if node.kind == "rule" and node not in finishing), None)


def _check(rules: Rules) -> None:
    children = expansion(rules)
    every = list(nodes.walk(map(nodes.rule, rules), children))
    nullable = derivable(every, children, by_leaves=False)
    try:
        graphlib.TopologicalSorter({node: leading(node, children(node), nullable) for node in every}).prepare()
    except graphlib.CycleError as cycle:
        name = min(node.value for node in cycle.args[1] if node.kind == "rule")
        raise GrammarError(
            f"The rule {name} is left-recursive, which GBNF does not allow. Write it with * or +."
        ) from None
    if stuck := unfinishable(rules, "root"):
        raise GrammarError(f"The rule {stuck} can never finish. Give it an alternative that ends.")


def _names(body: Node) -> list[str]:
    return [node.value for node in nodes.walk([body]) if node.kind == "rule"]


def _without_tail_calls(name: str, rules: Rules, untangle: bool) -> Node:
    """Rewrites R ::= A R | B as R ::= A* B.

    To `untangle`, it also finds such calls one rule down, and rewrites R ::= A (B R | C)* as R ::= A (B A | C)*.
    """

    def split(node: Node, sees_through: bool = untangle) -> tuple[Node, Node]:
        """What comes before a last call of the rule, and the ways with no such call."""
        if node is nodes.rule(name):
            return EMPTY, NOTHING
        if node.is_regular:
            return NOTHING, node
        if node.kind == "rule" and sees_through and rules[node.value].size <= _LARGEST_SEEN_THROUGH:
            again, last = split(rules[node.value], False)
        elif node.kind == "sequence":
            again, last = (nodes.sequence((*node.items[:-1], half)) for half in split(node.items[-1], sees_through))
        elif node.kind == "choice" or (node.kind == "repeat" and node.value == (0, 1)):
            items = node.items if node.kind == "choice" else (*node.items, EMPTY)
            again, last = map(nodes.choice, zip(*(split(item, sees_through) for item in items), strict=True))
        else:
            again = NOTHING
        return (NOTHING, node) if again is NOTHING else (again, last)

    again, last = split(rules[name])
    body = nodes.sequence((nodes.repeat(again, 0, None), last))
    *head, loop = body.items if body.kind == "sequence" and body.items else (body,)
    for _ in range(_MOST_TAIL_CALLS):
        if untangle and loop.kind == "repeat" and loop.value == (0, None):
            again, last = split(loop.items[0])
            loop = nodes.repeat(nodes.choice([last, nodes.sequence([again, *head])]), 0, None)
    return nodes.sequence([*head, loop])
