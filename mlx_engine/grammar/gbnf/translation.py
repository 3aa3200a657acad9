"""Writes parsed GBNF in llguidance's Lark dialect. All names are generated, and every character is an escape."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from mlx_engine.grammar.gbnf import ambiguity, nodes
from mlx_engine.grammar.gbnf.loops import Machines
from mlx_engine.grammar.gbnf.nodes import Node
from mlx_engine.grammar.gbnf.rules import Rules, simplify
from mlx_engine.grammar.gbnf.terminals import ROOT, Lexing
from mlx_engine.grammar.lark import NO_FORCING, Lark, TokenReference, contested


def translate(rules: Rules) -> Lark:
    tries = [_tried(rules, untangle=True)]
    # Where a rule still starts at every character, untangling its parts can multiply the cost.
    if tries[0][1].rate:
        tries.append(_tried(rules, untangle=False))
    lark, growth = min(tries, key=lambda each: (bool(each[1].slow_rule), each[1].rate))
    return replace(lark, slow_rule=growth.slow_rule)


def _tried(rules: Rules, untangle: bool) -> tuple[Lark, ambiguity.Growth]:
    lexing = Lexing(simplify(rules, untangle))
    names = {node: f"r{index}" for index, node in enumerate(nodes.walk([ROOT], lexing.children))}
    if lexing.is_terminal(*lexing.children(ROOT)):
        return _written(lexing, names), ambiguity.Growth()
    lark = _written(lexing, names, Machines(lexing, names) if untangle else None)
    return lark, ambiguity.growth(lark, {names[node]: rule for node, rule in _rules_and_loops(names, lexing)})


def _written(lexing: Lexing, rule_names: Mapping[Node, str], machines: Machines | None = None) -> Lark:
    lexed = nodes.walk(node for node in rule_names if node.is_regular and lexing.is_terminal(node))
    terminal_names = {node: f"T{index}" for index, node in enumerate(lexed)}
    lines, tokens = [NO_FORCING, f"start: {rule_names[ROOT]}"], []
    for node, name in rule_names.items():
        if node.kind == "token":
            tokens.append(TokenReference(name, node.value[0], node.value[1], node in lexing.contested_tokens))
        elif lexing.is_terminal(node):
            lines.append(f"{name}: {terminal_names[node]}")
        else:
            body = machines and machines.body(node)
            lines.append(f"{name}: {body or _body(node, [rule_names[child] for child in lexing.children(node)])}")
    lines += machines.lines if machines else []
    for node, name in terminal_names.items():
        lines.append(f"{name}: {_body(node, [terminal_names[item] for item in node.items])}")
    for token in tokens:
        if token.negated and token.is_contested:
            raise contested(token)
    return Lark("\n".join(lines), tuple(tokens))


def _rules_and_loops(parsed: Iterable[Node], lexing: Lexing) -> Iterator[tuple[Node, str]]:
    """Those that the parser runs, each with its rule's name. Inner rules come first, so that they get the blame."""

    def within_rule(node: Node) -> tuple[Node, ...]:
        return () if node.kind == "rule" else lexing.children(node)

    for rule in reversed([node for node in parsed if node.kind == "rule"]):
        yield from (
            (part, rule.value) for part in nodes.walk(lexing.children(rule), within_rule) if lexing.is_loop(part)
        )
        yield rule, rule.value


def _body(node: Node, parts: list[str]) -> str:
    if node.kind == "chars":
        return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.value) + "]/"
    if node.kind == "repeat":
        least, most = node.value
        return f"{parts[0]}{{{least},{'' if most is None else most}}}"
    return (" | " if node.kind == "choice" else " ").join(parts) or '""'
