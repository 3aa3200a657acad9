"""Writes parsed GBNF in llguidance's Lark dialect. All names are generated, and every character is an escape."""

from collections.abc import Iterator

from mlx_engine.grammar.gbnf import ambiguity, nodes
from mlx_engine.grammar.gbnf.loops import Machines
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.rules import Rules, simplify
from mlx_engine.grammar.gbnf.terminals import ROOT, Lexing
from mlx_engine.grammar.lark import NO_FORCING, Lark, TokenReference, contested


def translate(rules: Rules) -> Lark:
    lexing = Lexing(simplify(rules))
    parsed = list(nodes.walk([ROOT], lexing.children))
    lexed = list(nodes.walk(node for node in parsed if node.is_regular and lexing.is_terminal(node)))
    rule_names = {node: f"r{index}" for index, node in enumerate(parsed)}
    terminal_names = {node: f"T{index}" for index, node in enumerate(lexed)}
    lines, tokens = [NO_FORCING, f"start: {rule_names[ROOT]}"], []
    machines = Machines(lexing, rule_names)
    for node, name in rule_names.items():
        if node.kind == "token":
            tokens.append(TokenReference(name, node.value[0], node.value[1], node in lexing.contested_tokens))
        elif lexing.is_terminal(node):
            lines.append(f"{name}: {terminal_names[node]}")
        else:
            parts = [rule_names[child] for child in lexing.children(node)]
            lines.append(f"{name}: {machines.body(node) or _body(node, parts)}")
    lines += machines.lines
    for node, name in terminal_names.items():
        lines.append(f"{name}: {_body(node, [terminal_names[item] for item in node.items])}")
    for token in tokens:
        if token.negated and token.is_contested:
            raise contested(token)
    lark = Lark("\n".join(lines), tuple(tokens))
    if not lexing.is_terminal(*lexing.children(ROOT)):
        ambiguity.check(lark, {rule_names[node]: name for node, name in _rules_and_loops(parsed, lexing)})
    return lark


def _rules_and_loops(parsed: list[Node], lexing: Lexing) -> Iterator[tuple[Node, str]]:
    """Those that the parser runs, each with its rule's name. Inner rules come first, so that they get the blame."""
    for rule in (node for node in reversed(parsed) if node.kind == "rule"):
        for part in nodes.walk(
            lexing.children(rule), lambda node: () if node.kind == "rule" else lexing.children(node)
        ):
            if part.kind == "repeat" and part.value[1] != 1 and not lexing.is_terminal(part):
                yield part, rule.value
        yield rule, rule.value


def _body(node: Node, parts: list[str]) -> str:
    if node.kind == "chars":
        return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.value) + "]/"
    if node.kind == "repeat":
        least, most = node.value
        return f"{parts[0]}{{{least},{'' if most is None else most}}}"
    return (" | " if node.kind == "choice" else " ").join(parts) or '""'
