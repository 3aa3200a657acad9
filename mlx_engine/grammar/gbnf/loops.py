"""Writes loops of text that lie within or beside each other as one state machine.

In `(text | list)*` with `text ::= [a-z ]+`, a new text could start at any character. The parser keeps an entry for each
place where a rule could have started, so every character would cost more than the last. Here each state is a rule that
starts with the state before it. They all start at one place, and so need one entry each.
"""

import math
from collections.abc import Callable, Iterable, Mapping

from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.rules import leading
from mlx_engine.grammar.gbnf.terminals import Lexing

# What is past these stays an ordinary rule.
_MOST_PARTS, _MOST_PARTS_IN_ALL, _MOST_COPIES, _DEEPEST = 600, 10_000, 100, 60
_LONGEST_WORD = 30
_LETTERS = ((ord("A"), ord("Z")), (ord("a"), ord("z")), (0xC0, nodes.MAX_CODE_POINT))


class Machines:
    def __init__(self, lexing: Lexing, names: Mapping[Node, str]) -> None:
        """`names` has the Lark rule of each node that the parser runs."""
        self.lines: list[str] = []
        self._children, self._names = lexing.children, names
        self._parts = self._limit = 0
        self._nullable = lexing.nullable
        self._loops = set(filter(lexing.is_loop, names))
        every = list(nodes.walk(names, lexing.expand))
        letters = [node for node in every if node.kind == "chars" and _has_letter(node)]
        one_letter = _holders(letters, every, lambda node: self._alone(node, lexing.expand(node)))
        # Runs of spaces or digits are short, so only loops of letters are worth a machine.
        texts = [node for node in self._loops if node in one_letter and (node.value[1] or math.inf) > _LONGEST_WORD]
        self._starts_as_text = _holders(texts, names, lambda node: self._edge(node, self._children(node)))
        self._ends_as_text = _holders(texts, names, lambda node: self._edge(node, self._children(node)[::-1]))
        self._open = self._starts_as_text | self._ends_as_text

    def body(self, node: Node) -> str | None:
        """None if the node does well as an ordinary rule."""
        self._limit = min(self._parts + _MOST_PARTS, _MOST_PARTS_IN_ALL)
        return self._written_out('""', node, ()) if self._is_tangled(node) and self._fits(node) else None

    def _edge(self, node: Node, children: tuple[Node, ...]) -> tuple[Node, ...]:
        return leading(node, children, self._nullable)

    def _alone(self, node: Node, children: tuple[Node, ...]) -> set[Node]:
        """The children that can be all of a match."""
        return {*self._edge(node, children)} & {*self._edge(node, children[::-1])}

    def _is_tangled(self, node: Node) -> bool:
        """Whether one text can follow another with nothing between. In a regular loop, what is between may be text."""
        children = self._children(node)
        if node in self._loops and node.is_regular:
            return children[0] in self._open
        follows_text = False
        for child in children * 2 if node in self._loops else children * (node.kind == "sequence"):
            if follows_text and child in self._starts_as_text:
                return True
            follows_text = child in self._ends_as_text or (follows_text and child in self._nullable)
        return False

    def _fits(self, node: Node) -> bool:
        return self._parts < self._limit and (node.kind != "repeat" or nodes.copies(*node.value) <= _MOST_COPIES)

    def _after(self, before: str, node: Node, within: tuple[Node, ...]) -> str:
        """What matches `before` and then the node."""
        self._parts += 1
        if node.kind == "repeat" and node.value[0] == 1 and node in self._open and _is_whole_turn(within):
            return self._after(before, self._children(node)[0], within)  # the outer loop does the repeating
        if node in self._open and node not in within and len(within) < _DEEPEST and self._fits(node):
            return self._written_out(before, node, within)
        return f"{before} {self._names[node]}"

    def _written_out(self, before: str, node: Node, within: tuple[Node, ...]) -> str:
        children, within = self._children(node), (*within, node)
        if node.kind == "choice":
            entry = self._state(before)
            return self._state(*[self._after(entry, child, within) for child in children])
        if node.kind != "repeat":
            for child in children:
                before = self._after(before, child, within)
            return before
        (least, most), states = node.value, [self._state(before)]
        for copy in range(copies := nodes.copies(least, most)):
            entry, line = self._state(states[-1]), len(self.lines) - 1
            states.append(self._state(self._after(entry, children[0], within)))
            if most is None and copy == copies - 1:
                self.lines[line] += f" | {states[-1]}"
        return self._state(*states[least:])

    def _state(self, *ways_in: str) -> str:
        self.lines.append(f"{(name := f's{len(self.lines)}')}: {' | '.join(ways_in)}")
        return name


def _is_whole_turn(within: tuple[Node, ...]) -> bool:
    """Whether the innermost of these is all of one turn of a loop that has no limit."""
    outer = next(node for node in reversed(within) if node.kind not in ("choice", "rule"))
    return outer.kind == "repeat" and outer.value in ((0, None), (1, None))


def _has_letter(chars: Node) -> bool:
    return any(low <= last and first <= high for low, high in chars.value for first, last in _LETTERS)


def _holders(parts: list[Node], every: Iterable[Node], held: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`parts`, and the nodes that hold one at any depth."""
    return set(nodes.walk(parts, nodes.parents(every, held).__getitem__))
