"""Checks that a grammar's rules can finish, and writes the regular ones into their users."""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.dependencies import used_first
from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import Node

Rules = Mapping[str, Node]
Children = Callable[[Node], tuple[Node, ...]]

ROOT = nodes.rule("root")
# A deeper rule stays a rule, which keeps every recursion over an expression shallow.
_DEEPEST_INLINED = 60


def inlined(rules: Rules) -> dict[str, Node]:
    """The root is then regular if the grammar has no recursion or tokens."""
    regular: dict[str, Node] = {}

    @cache
    def inline(node: Node) -> Node:
        if node.kind == "rule":
            return regular.get(node.value, node)
        return node if node.is_regular or not node.items else nodes.rebuild(node, map(inline, node.items))

    for name in used_first({name: _names(body) for name, body in rules.items()}):
        body = inline(rules[name])
        if body.is_regular and body.depth <= _DEEPEST_INLINED:
            regular[name] = body
    return {name: inline(body) for name, body in rules.items()}


def derivable(every: list[Node], children: Children, by_leaves: bool) -> set[Node]:
    """The nodes that can match the empty text or, `by_leaves`, any text at all."""
    parents, missing, found = defaultdict(list), {}, set()
    for node in every:
        for child in set(children(node)):
            parents[child].append(node)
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


def _leading(node: Node, children: tuple[Node, ...], nullable: set[Node]) -> tuple[Node, ...]:
    """The children with which a match of `node` can begin."""
    if node.kind != "sequence":
        return children
    return children[: 1 + next((i for i, child in enumerate(children) if child not in nullable), len(children))]


def expansion(rules: Rules) -> Children:
    return lambda node: (rules[node.value],) if node.kind == "rule" else node.items


def check(rules: Rules) -> None:
    children = expansion(rules)
    every = list(nodes.walk(map(nodes.rule, rules), children))
    nullable = derivable(every, children, by_leaves=False)
    try:
        graphlib.TopologicalSorter({node: _leading(node, children(node), nullable) for node in every}).prepare()
    except graphlib.CycleError as cycle:
        name = min(node.value for node in cycle.args[1] if node.kind == "rule")
        raise GrammarError(
            f"The rule {name} is left-recursive, which GBNF does not allow. Write it with * or +."
        ) from None
    reached = list(nodes.walk([ROOT], children))
    finishing = derivable(reached, children, by_leaves=True)
    for node in reversed(reached):
        if node.kind == "rule" and node not in finishing:
            raise GrammarError(f"The rule {node.value} can never finish. Give it an alternative that ends.")


def _names(body: Node) -> list[str]:
    return [node.value for node in nodes.walk([body]) if node.kind == "rule"]
