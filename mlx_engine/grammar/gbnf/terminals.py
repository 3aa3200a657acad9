"""Chooses which parts of a grammar llguidance's lexer may match whole.

That lexer is fast, but greedy, and it never backs up: it goes on for as long as any allowed terminal can.
So terminal q is unsafe if a terminal p, allowed at the same point, can match a text and be followed by a
character with which q goes on. We start from the largest terminals and split the unsafe ones until none
is left. Single characters are always safe.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.automata import Alphabet, Automaton, OutOfWork, Rivalry, Work, rivalry
from mlx_engine.grammar.gbnf.nodes import EMPTY, Node
from mlx_engine.grammar.gbnf.rules import Rules, derivable, expansion, leading

MAX_WORK = 600_000  # under a second
_GENTLE_ROUNDS = 10  # of splitting by one level; after them, an unsafe terminal goes straight to characters
ROOT = nodes.rule("root")


class Lexing:
    """A grammar as parser rules over terminals: `children` of a terminal are none."""

    def __init__(self, rules: Rules) -> None:
        self._rules = {name: _group(body) for name, body in rules.items()}
        self.expand = expansion(self._rules)
        self._split: set[Node] = {EMPTY}
        # The tokens that can stand where a character could too.
        self.contested_tokens: set[Node] = set()
        self.nullable: set[Node] = set()
        if self._rules["root"].is_regular:
            return
        every = list(nodes.walk([ROOT], self.expand))
        self.nullable = derivable(every, self.expand, by_leaves=False)
        self._work = work = Work(MAX_WORK)
        self._alphabet = alphabet = Alphabet(node for node in every if node.kind == "chars")
        self._automaton = automaton = cache(lambda node: Automaton(node, alphabet, work))
        self._rivalry = cache(
            lambda p, q: rivalry(automaton(p), automaton(q), work) if p.is_regular else _token_rivalry(p, q)
        )
        try:
            rounds = 0
            while unsafe := self._unsafe_terminals():
                rounds += 1
                if rounds > _GENTLE_ROUNDS:
                    unsafe = {node for node in nodes.walk(unsafe) if node.items}
                self._split |= unsafe
        except OutOfWork:
            if any(node.kind == "token" for node in every):  # only the finished search shows which are contested
                raise GrammarError(
                    f"The grammar takes over the limit of {MAX_WORK:,} steps to translate. Make it smaller, or "
                    "less ambiguous."
                ) from None
            self._split = {EMPTY, *(node for node in every if node.items)}

    def is_terminal(self, node: Node) -> bool:
        return node.kind == "token" or (node.is_regular and node not in self._split)

    def is_loop(self, node: Node) -> bool:
        """One that the parser runs."""
        return node.kind == "repeat" and node.value[1] != 1 and not self.is_terminal(node)

    def children(self, node: Node) -> tuple[Node, ...]:
        return () if self.is_terminal(node) else self.expand(node)

    def _unsafe_terminals(self) -> set[Node]:
        every = list(nodes.walk([ROOT], self.children))
        terminals = [node for node in every if self.is_terminal(node)]
        start, follow = self._start_and_follow(every, terminals)
        first_chars = [self._automaton(node).first_chars if node.is_regular else 0 for node in terminals]
        tokens = sum(1 << index for index, node in enumerate(terminals) if node.kind == "token")

        @cache
        def chars_of(members: int) -> int:
            return _union(first_chars[index] for index in self._bits(members))

        @cache
        def starting_with(chars: int) -> int:
            self._work.spend(len(terminals) // 4)
            return sum(1 << index for index, own in enumerate(first_chars) if own & chars) if chars else tokens

        unsafe: set[Node] = set()
        contested = 0
        together = [0] * len(terminals)
        # Each entry says that all of one set can be allowed at the same point as all of the other.
        pending = {(members, members) for members in (start, *follow)}
        seen = set(pending)
        while pending:
            these, those = pending.pop()
            contested |= these & tokens if those & ~tokens else 0
            for p in self._bits(these):
                rivals = those & starting_with(first_chars[p]) & ~together[p]
                together[p] |= rivals
                for q in self._bits(rivals):
                    overlap, continuations = self._rivalry(terminals[p], terminals[q])
                    if continuations:
                        contested |= follow[p] & tokens
                        if self._alphabet.may_share_first_byte(continuations, chars_of(follow[p])):
                            unsafe.add(terminals[q])
                    if overlap and (after := (follow[p], follow[q])) not in seen:
                        seen.add(after)
                        pending.add(after)
        self.contested_tokens = {terminals[index] for index in self._bits(contested)}
        return unsafe

    def _start_and_follow(self, every: list[Node], terminals: list[Node]) -> tuple[int, list[int]]:
        """The terminals that can come first, and those that can follow each terminal, as bit masks."""
        first = defaultdict(int, {node: 1 << index for index, node in enumerate(terminals)})
        self._spread(first, nodes.parents(every, lambda node: leading(node, self.children(node), self.nullable)))
        follow: dict[Node, int] = defaultdict(int)
        ends = defaultdict(list)
        for node in every:
            self._work.spend(4 + len(self.children(node)))
            after, is_last = 0, True
            for child in reversed(self.children(node)):
                follow[child] |= first[child] if self.is_loop(node) else after
                if is_last:
                    ends[node].append(child)
                if node.kind == "sequence":
                    is_last &= child in self.nullable
                    after = first[child] | (after if child in self.nullable else 0)
        self._spread(follow, ends)
        return first[ROOT], [follow[node] for node in terminals]

    def _spread(self, masks: dict[Node, int], edges: dict[Node, list[Node]]) -> None:
        pending = deque(masks)
        while pending:
            source = pending.popleft()
            self._work.spend(1 + len(edges[source]))
            for target in edges[source]:
                if masks[source] & ~masks[target]:
                    masks[target] |= masks[source]
                    pending.append(target)

    def _bits(self, mask: int) -> Iterator[int]:
        self._work.spend(mask.bit_count())
        while mask:
            yield (index := mask.bit_length() - 1)
            mask ^= 1 << index


def _token_rivalry(first: Node, second: Node) -> Rivalry:
    if first.value[0] != second.value[0] and (first.value[1] or second.value[1]):
        # Of two references that match a token, llguidance follows only one.
        raise GrammarError(
            "A negated token stands at the same point as a different token, which cannot be enforced "
            "exactly. Let only <x> and !<x> compete."
        )
    return Rivalry(first is second, 0)


def _union(masks: Iterable[int]) -> int:
    result = 0
    for mask in masks:
        result |= mask
    return result


def _group(node: Node) -> Node:
    """The same expression with each longest run of regular parts as one part."""
    if node.is_regular or not node.items:
        return node
    items = [_group(item) for item in node.items]
    if node.kind == "sequence":
        runs = groupby(items, lambda item: item.is_regular)
        return nodes.sequence(
            part for is_regular, run in runs for part in ([nodes.sequence(run)] if is_regular else run)
        )
    if node.kind == "choice":
        regular = nodes.choice(item for item in items if item.is_regular)
        return nodes.either(regular, nodes.choice(item for item in items if not item.is_regular))
    (body,) = items
    if node.value == (0, None) and body.kind == "choice" and body.items[0].is_regular:
        # (A | B)* is A* (B A*)*, in which free text is one terminal instead of one a character.
        text = nodes.repeat(body.items[0], 0, None)
        return nodes.sequence([text, nodes.repeat(nodes.sequence([nodes.choice(body.items[1:]), text]), 0, None)])
    return nodes.rebuild(node, items)
