"""One grammar for a whole reply: free reasoning, then an answer or tool calls."""

import json
from functools import lru_cache
from typing import NamedTuple

from mlx_engine.dialogue.formats import GEMMA, GEMMA_QUOTE, LLAMA, Dialect
from mlx_engine.dialogue.gemma_arguments import ArgumentRules
from mlx_engine.dialogue.tools import Tool, Toolbox
from mlx_engine.errors import GrammarError, InvalidRequestError
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.grammar.lark import Lark, TokenReference
from mlx_engine.grammar.schema import json_rule

_TEXT = "/(?s:.*)/"


class ReplyGrammar(NamedTuple):
    grammar: Grammar
    unenforced: frozenset[str]  # the tools whose calls must be checked afterwards


@lru_cache(maxsize=32)
def reply_grammar(dialect: Dialect, toolbox: Toolbox, answer: Grammar | None, reasoning: str) -> ReplyGrammar:
    """`reasoning` is "none", "optional", or "begun" where the prompt has opened it."""
    if answer and toolbox.callable and (toolbox.is_required or not answer.is_json):
        raise InvalidRequestError('With tools, a reply can take only a schema, and only under tool_choice "auto".')
    return _Writer(dialect).write(toolbox, answer, reasoning)


class _Writer:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._lines: list[str] = []
        self._tokens: dict[str, TokenReference] = {}
        self._unenforced: set[str] = set()

    def write(self, toolbox: Toolbox, answer: Grammar | None, reasoning: str) -> ReplyGrammar:
        if answer:
            self._lines.append(answer.source.as_rule("answer"))
            self._tokens |= {str(token): token for token in answer.source.tokens}
        body = self._answer_or_calls(toolbox, answer is not None) if toolbox.callable else "answer"
        thought = ""
        if (thinking := self._dialect.thinking) and reasoning != "none":
            thought = f"{_TEXT} {self._marker(thinking.closing)} {_literal(thinking.gap)}"
            if reasoning == "optional":
                thought = f"({self._marker(thinking.opening)} {thought})?"
        text = "\n".join([*self._lines, f"start: {thought} ({body})"])
        return ReplyGrammar(Grammar(Lark(text, tuple(self._tokens.values()))), frozenset(self._unenforced))

    def _answer_or_calls(self, toolbox: Toolbox, has_schema: bool) -> str:
        calling = self._dialect.calling
        opening, closing = self._marker(calling.opening), self._marker(calling.closing)
        is_token = calling.opening in self._dialect.tokens
        arguments = self._gemma_arguments if calling is GEMMA else self._json_arguments
        bodies = [
            f"{_literal(calling.head.replace('NAME', tool.name))} {arguments(tool, f'tool{index}')}"
            for index, tool in enumerate(toolbox.callable)
        ]
        self._lines.append(f"call: ({' | '.join(bodies)}) {_literal(calling.tail)} {closing}")
        if calling is LLAMA:
            # Its call is bare JSON. Beside a schema, only the optional tag can tell the two apart.
            if has_schema and not is_token:
                raise InvalidRequestError("This model cannot tell a call from a JSON answer. Drop tools or the schema.")
            tag = f"{opening}?" if is_token else ""
            if toolbox.is_required or has_schema:
                return f"{opening} call | answer" if has_schema else f"{tag} call"
            return rf"/[ \t\n]*/ call | /[ \t\n]*([^{{ \t\n](?s:.*))?/ {f'({opening} call)?' * is_token}"
        calls = f"call ({_literal(calling.between or '')} {opening} call)*" if toolbox.is_parallel else "call"
        if toolbox.is_required or has_schema:
            return f"{opening} {calls}" + " | answer" * has_schema
        if is_token:
            return f"{_TEXT} ({opening} {calls})?"
        self._lines += [f"FREE: {_TEXT}", f"lead[lazy]: FREE {opening}"]
        return f"FREE | lead {calls}"

    def _json_arguments(self, tool: Tool, name: str) -> str:
        try:
            rule = _checked_rule(tool, lenient=False)
        except GrammarError as error:
            if tool.is_strict:
                raise GrammarError(f"In the tool {tool.name}: {error}") from error
            rule = _checked_rule(tool, lenient=True)
            self._unenforced.add(tool.name)
        self._lines.append(f"{name}: {rule}")
        return name

    def _gemma_arguments(self, tool: Tool, name: str) -> str:
        try:
            rules = ArgumentRules(tool.closed_parameters, name, self._marker(GEMMA_QUOTE))
        except GrammarError as error:
            raise GrammarError(f"In the tool {tool.name}: {error}") from error
        if rules.gaps and tool.is_strict:
            raise GrammarError(
                f"In the strict tool {tool.name}, {rules.gaps[0]} cannot be enforced in Gemma 4's calls."
            )
        self._lines += rules.lines
        self._unenforced.add(tool.name)  # cheap, and it covers keywords that sit beside a type
        return rules.start

    def _marker(self, marker: str) -> str:
        if marker not in self._dialect.tokens:
            return _literal(marker)
        return self._tokens.setdefault(marker, TokenReference(f"marker{len(self._tokens)}", marker, False, False)).rule


def _checked_rule(tool: Tool, lenient: bool) -> str:
    rule = json_rule(tool.closed_parameters, lenient=lenient)
    Grammar(Lark(f"start: {rule}"))  # alone, so that an error is known to be this tool's
    return rule


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
