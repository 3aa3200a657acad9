"""A grammar as a state machine that is built as it is used. Each state is a set of stacks.

Its symbols are the 256 bytes and, after those, whole tokens. A set of symbols is a bit mask.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from mlx_engine.grammar.gbnf.memo import Memo, Task
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.source import Gbnf
from mlx_engine.grammar.gbnf.stacks import END, Place, Stacks, any_of, onto, stacks
from mlx_engine.grammar.gbnf.utf8 import as_bytes

Move = tuple[int, Stacks]  # symbols, and the state that they lead to
Moves = tuple[Move, ...]  # no two share a symbol

# A long list of words has more to work out, with no ambiguity.
_STEPS_FOR_A_LETTER, _MOST_EXTRA_STEPS = 100, 2_000_000


class Machine(Memo):
    def __init__(self, source: Gbnf, token_symbols: Mapping[Node, int]) -> None:
        letters = sum(item.kind == "chars" for node in source.parts for item in node.items)
        super().__init__(min(_STEPS_FOR_A_LETTER * letters, _MOST_EXTRA_STEPS))
        self._source, self._token_symbols = source, token_symbols
        self._last_needed: dict[Node, int] = {}

    def start(self, node: Node, done: int = 0) -> Stacks:
        """The state in which only the rest of `node` is to come."""
        least, most = self._least_done(node), node.value[1] if node.kind == "repeat" else None
        if node.kind == "sequence" and len(node.items) - done < 2:
            return self.start(node.items[done]) if node.items[done:] else END
        if done == most:
            return END
        if node.kind == "repeat" and most is None:
            done = min(done, least)
        return stacks({Place(node, done, bool(most) and done >= least): END}, can_end=done >= least)

    def moves(self, state: Stacks) -> Moves:
        moves: Moves = self.run(Machine._moves, state)
        return moves

    def after(self, state: Stacks, symbols: Iterable[int]) -> Stacks | None:
        for symbol in symbols:
            for some, target in self.moves(state):
                if some >> symbol & 1:
                    state = target
                    break
            else:
                return None
        return state

    def alike_for(self, state: Stacks, length: int) -> Stacks:
        """A state that allows the same next `length` bytes, and stays the same while a long count runs down."""
        tops = {}
        for place, below in state.tops:
            is_far = place.has_spare_turns and place.node.value[1] - place.done >= length
            tops[place._replace(done=self._least_done(place.node)) if is_far else place] = below
        return stacks(tops, state.can_end) if len(tops) == len(state.tops) else state

    def _moves(self, state: Stacks) -> Task[Moves]:
        ways = []
        for place, below in state.tops:
            ways += yield from self._first_moves(place.node, place.done, below)
        return (yield from self._merged(ways))

    def _first_moves(self, node: Node, done: int, below: Stacks) -> Task[list[Move]]:
        """Those within the rest of `node`. They are worked out once, whatever lies below."""
        ways = []
        for symbols, upper in (yield Machine._moves_within, node, done):
            ways.append((symbols, (yield onto, upper, below)))
        return ways

    def _moves_within(self, node: Node, done: int) -> Task[Moves]:
        if node.kind in ("bytes", "token"):
            return ((node.value if node.kind == "bytes" else self._token_symbols[node], END),)
        ways = []
        if node.kind in ("chars", "rule", "choice"):
            for item in self._alternatives(node):
                ways += yield Machine._moves_within, item, 0
        elif node.items:
            item, rest = node.items[done if node.kind == "sequence" else 0], self.start(node, done + 1)
            ways += yield from self._first_moves(item, 0, rest)
            if node.kind == "sequence" and item in self._source.nullable:
                ways += yield Machine._moves, rest
        return (yield from self._merged(ways))

    def _alternatives(self, node: Node) -> tuple[Node, ...]:
        return (as_bytes(node),) if node.kind == "chars" else self._source.children(node)

    def _merged(self, ways: list[Move]) -> Task[Moves]:
        by_symbols = defaultdict(set)
        for symbols, target in ways:
            by_symbols[symbols].add(target)
        parts: list[tuple[int, set[Stacks]]] = []
        seen = 0
        for symbols, targets in by_symbols.items():
            if symbols & seen:
                self.spend(len(parts) // 4)
                shared = [(old & symbols, others | targets) for old, others in parts if old & symbols]
                parts = [(old & ~symbols, others) for old, others in parts if old & ~symbols] + shared
            if symbols & ~seen:
                parts.append((symbols & ~seen, targets))
            seen |= symbols
        by_target: dict[Stacks, int] = defaultdict(int)
        for symbols, targets in parts:
            by_target[(yield from any_of(targets))] |= symbols
        return tuple((symbols, target) for target, symbols in by_target.items())

    def _least_done(self, node: Node) -> int:
        """How much of it must be done before the rest can be empty."""
        if node in self._source.nullable:
            return 0
        if node.kind == "sequence" and node not in self._last_needed:
            needed = (count for count, item in enumerate(node.items, 1) if item not in self._source.nullable)
            self._last_needed[node] = max(needed)
        return int(node.value[0]) if node.kind == "repeat" else self._last_needed.get(node, 1)
