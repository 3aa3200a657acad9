"""Writes loops that lie within or beside each other as one state machine.

In `(text | list)*` with `text ::= [a-z ]+`, a new text could start at any character. The parser keeps an entry for each
place where a rule could have started, so every character would cost more than the last. Here each state is a rule that
starts with the state before it. They all start at one place, and so need one entry each.
"""

from collections import defaultdict
from collections.abc import Mapping

from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.rules import leading
from mlx_engine.grammar.gbnf.terminals import Lexing

# What is past these stays an ordinary rule.
_MOST_PARTS, _MOST_PARTS_IN_ALL, _MOST_COPIES, _DEEPEST = 600, 10_000, 100, 60


class Machines:
    def __init__(self, lexing: Lexing, names: Mapping[Node, str]) -> None:
        """`names` has the Lark rule of each node that the parser runs."""
        self.lines: list[str] = []
        self._children, self._names = lexing.children, names
        self._parts = self._limit = 0
        repeats = (node for node in names if node.kind == "repeat" and not lexing.is_terminal(node))
        self._loops = {node for node in repeats if node.value[1] != 1}
        around = defaultdict(list)
        for node in names:
            children = self._children(node)
            for child in {*leading(node, children, lexing.nullable), *leading(node, children[::-1], lexing.nullable)}:
                around[child].append(node)
        # Those that can start or end with a loop.
        self._open = set(nodes.walk((node for node in self._loops if node.value[1] is None), around.__getitem__))

    def body(self, node: Node) -> str | None:
        """None if the node does well as an ordinary rule."""
        count = sum(child in self._open for child in self._children(node))
        self._limit = min(self._parts + _MOST_PARTS, _MOST_PARTS_IN_ALL)
        is_tangled = count > 0 if node in self._loops else count > 1 and node.kind == "sequence"
        return self._written_out('""', node, ()) if is_tangled and self._fits(node) else None

    def _fits(self, node: Node) -> bool:
        return self._parts < self._limit and (node.kind != "repeat" or _copies(node) <= _MOST_COPIES)

    def _after(self, before: str, node: Node, within: tuple[Node, ...]) -> str:
        """What matches `before` and then the node."""
        self._parts += 1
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
        for copy in range(_copies(node)):
            entry, line = self._state(states[-1]), len(self.lines) - 1
            states.append(self._state(self._after(entry, children[0], within)))
            if most is None and copy == _copies(node) - 1:
                self.lines[line] += f" | {states[-1]}"
        return self._state(*states[least:])

    def _state(self, *ways_in: str) -> str:
        self.lines.append(f"{(name := f's{len(self.lines)}')}: {' | '.join(ways_in)}")
        return name


def _copies(repeat: Node) -> int:
    least, most = repeat.value
    return int(most or max(least, 1))
