"""Parses llama.cpp's GBNF into rules."""

import re
from collections.abc import Callable, Mapping
from typing import NoReturn

from mlx_engine.errors import GrammarError, GrammarSyntaxError
from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import Node

MAX_NESTING = 100
MAX_RULES = 10_000

_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_NUMBER = re.compile(r"[0-9]{1,9}")
_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_BAR = re.compile(_SPACE_AND_LINES.pattern + r"\|")  # it may start the next line
_TOKEN = re.compile(r"(!?)(?:<\[([0-9]{1,9})\]>|(<(?!\[)[^>]*>))")
_HEX_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{char: char for char in '\\"[]-'}}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(text: str) -> dict[str, Node]:
    """Every rule that is mentioned is defined, and so is `root`."""
    return _Parser(text.removeprefix("\ufeff")).rules()


def parse_body(text: str, named: Mapping[str, Node]) -> Node:
    """One rule's body, with what its names stand for."""
    return _Parser(text.strip(), named.__getitem__).choice()


class _Parser:
    def __init__(self, text: str, meaning: Callable[[str], Node] = nodes.rule) -> None:
        self._text, self._meaning = text, meaning
        self._at = 0
        self._nesting = 0
        self._first_uses: dict[str, int] = {}

    def rules(self) -> dict[str, Node]:
        rules: dict[str, Node] = {}
        self._match(_SPACE_AND_LINES)
        while self._peek():
            name = self._match(_NAME)
            if not name:
                self._fail("Expected a rule's name.")
            self._match(_SPACE)
            if not self._take("::="):
                self._unexpected("::=")
            self._match(_SPACE_AND_LINES)
            rules[name] = self.choice()  # as in llama.cpp, a later definition replaces an earlier one
            if self._peek() not in ("", "\r", "\n"):
                self._unexpected("the end of the rule")
            if len(rules) > MAX_RULES:
                self._fail(f"The grammar has over the limit of {MAX_RULES:,} rules.")
            self._match(_SPACE_AND_LINES)
        for name, place in self._first_uses.items():
            if name not in rules:
                self._fail(f"The rule {name} is not defined.", place)
        if "root" not in rules:
            raise GrammarError("The grammar has no rule named root. Add one: it is where a reply starts.")
        return rules

    def choice(self) -> Node:
        alternatives = [self._sequence()]
        while self._match(_BAR):
            self._match(_SPACE_AND_LINES)
            alternatives.append(self._sequence())
        return nodes.choice(alternatives)

    def _sequence(self) -> Node:
        items: list[Node] = []
        while True:
            start = self._at
            if bounds := self._quantifier():
                if not items:
                    self._fail("There is nothing before this to repeat.", start)
                try:
                    items[-1] = nodes.repeat(items[-1], *bounds)
                except GrammarError as error:
                    self._fail(str(error), start)
            elif item := self._item():
                items.append(item)
            else:
                return nodes.sequence(items)
            if items[-1].depth > MAX_NESTING:
                self._fail(f"Expressions nest deeper than the limit of {MAX_NESTING}.", start)
            self._skip_space()

    def _item(self) -> Node | None:
        start = self._at
        if self._take('"'):
            return nodes.literal(iter(lambda: None if self._take('"') else self._char(start), None))
        if self._take("["):
            return self._class(start)
        if self._take("."):
            return nodes.chars([], negated=True)
        if self._take("("):
            return self._group(start)
        if self._peek() in ("<", "!"):
            if not (token := _TOKEN.match(self._text, start)):
                self._fail("Expected a token: <[id]>, <name>, or either after a !.")
            self._at = token.end()
            return nodes.token(token[3] or int(token[2]), negated=bool(token[1]))
        if name := self._match(_NAME):
            self._first_uses.setdefault(name, start)
            return self._meaning(name)
        return None

    def _group(self, start: int) -> Node:
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            self._fail(f"Parentheses nest deeper than the limit of {MAX_NESTING}.", start)
        self._skip_space()
        inner = self.choice()
        if not self._take(")"):
            self._unexpected(")") if self._peek() else self._fail("This ( is never closed.", start)
        self._nesting -= 1
        return inner

    def _class(self, start: int) -> Node:
        negated = self._take("^")
        ranges = []
        while not self._take("]"):
            low = high = self._char(start)
            if not self._text.startswith("-]", self._at) and self._take("-"):
                high = self._char(start)
            ranges.append((low, high))
        return nodes.chars(ranges, negated) if ranges else nodes.EMPTY  # llama.cpp reads [] as ""

    def _char(self, opened_at: int) -> int:
        char = self._peek()
        if not char:
            self._fail(f"This {self._text[opened_at]} is never closed.", opened_at)
        if char == "\\":
            if digits := self._match(_HEX_ESCAPE):
                return int(digits[2:], 16)
            if not (char := _ESCAPES.get(self._text[self._at + 1 : self._at + 2], "")):
                self._fail(r"Unknown escape. GBNF has \n \r \t \\ \" \[ \] \- \xHH \uHHHH and \UHHHHHHHH.")
            self._at += 1
        self._at += 1
        return ord(char)

    def _quantifier(self) -> tuple[int, int | None] | None:
        start = self._at
        if bounds := _QUANTIFIERS.get(self._peek()):
            self._at += 1
            return bounds
        if not self._take("{"):
            return None
        least = most = self._number()
        if least is None:
            self._unexpected("a number, as in {0,3}")
        if self._take(","):
            most = self._number()
        if not self._take("}"):
            self._unexpected("}")
        if most is not None and most < least:
            self._fail(f"The upper count {most} is below the lower count {least}.", start)
        return least, most

    def _number(self) -> int | None:
        self._skip_space()
        digits = self._match(_NUMBER)
        self._skip_space()
        return int(digits) if digits else None

    def _skip_space(self) -> None:
        self._match(_SPACE_AND_LINES if self._nesting else _SPACE)

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _take(self, expected: str) -> bool:
        found = self._text.startswith(expected, self._at)
        self._at += len(expected) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _unexpected(self, expected: str) -> NoReturn:
        self._fail(f"Expected {expected}, not {repr(self._peek()) if self._peek() else 'the end'}.")

    def _fail(self, problem: str, at: int | None = None) -> NoReturn:
        raise GrammarSyntaxError(problem, self._text, self._at if at is None else at)
