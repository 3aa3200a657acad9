"""GBNF that llguidance's lexer cannot take: it has recursion, token references or too many repeats."""

from collections.abc import Mapping

from mlx_engine.grammar.gbnf import nodes, parser
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.rules import ROOT, Rules, derivable, expansion


class Gbnf:
    def __init__(self, rules: Rules, start: Node = ROOT) -> None:
        self.rules, self.start, self.children = rules, start, expansion(rules)
        self.parts = list(nodes.walk([start], self.children))  # all that a reply can reach
        self.nullable = derivable(self.parts, self.children, by_leaves=False)
        self.references = [node for node in self.parts if node.kind == "token"]
        self.tokens: tuple[int | str, ...] = tuple(dict.fromkeys(node.value[0] for node in self.references))

    def within(self, frame: str, answer: str, tokens: Mapping[str, str], texts: Mapping[str, str]) -> "Gbnf":
        """`frame` is a rule's body, in which the name `answer` stands for this grammar.

        `tokens` gives a name to each token. `texts` has the names that stand for any text up to a string.
        """
        rules, named = dict(self.rules), {answer: self.start}
        named |= {name: nodes.token(token, negated=False) for token, name in tokens.items()}
        for name, end in texts.items():
            rules |= _text_up_to(end)
            named[name] = nodes.rule(f"{end} 0")
        return Gbnf(rules, parser.parse_body(frame, named))


def _text_up_to(end: str) -> Rules:
    """A rule for each length of `end` that the text so far ends with. No user's rule has a space in its name."""
    rules = {f"{end} {len(end)}": nodes.EMPTY}
    for length in range(len(end)):
        ways = [(nodes.chars([(ord(char), ord(char)) for char in end], negated=True), 0)]
        for char in set(end):
            kept = max(n for n in range(length + 2) if (end[:length] + char).endswith(end[:n]))
            ways.append((nodes.literal([ord(char)]), kept))
        rules[f"{end} {length}"] = nodes.choice(nodes.sequence([first, nodes.rule(f"{end} {n}")]) for first, n in ways)
    return rules
