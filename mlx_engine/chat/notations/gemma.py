"""Gemma 4's arguments: {city:<|"|>Oslo<|"|>,days:2} is JSON with bare keys, and a token for the quote."""

import json
import re

from mlx_engine.grammar.lark import TEXT, literal
from mlx_engine.grammar.schema.reader import JsonReader, Phase, TranslatingReader, escaped
from mlx_engine.grammar.schema.rules import Rules
from mlx_engine.grammar.schema.shapes import Object, Shape, Text
from mlx_engine.grammar.schema.spacing import WHITE_SPACE
from mlx_engine.grammar.schema.strings import bare_string

_WORD = r"(?:true|false|null|-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)"
# A bare key ends at the first colon that a whole value, or an opening, follows. Here, NUL stands for the quote.
_KEY_END = re.compile(rf":\s*(?:[{{\[\x00]|{_WORD}\s*[,}}])")
# Of a key that is not listed: up to its first colon, and after each colon. Neither is the rest of a number.
_KEY_START = r"/[^:,} \t\r\n][^:\r\n]*/ & ~/[0-9][0-9.eE+ -]*[,}](?s:.*)/"
_KEY_REST = rf"/[^:,{{}}\[\] \t\r\n][^:,{{}}\r\n]*/ & ~/{_WORD} (?s:.*)/"


class GemmaRules(Rules):
    def __init__(self, prefix: str, quote: str) -> None:
        """`quote` is the rule for the quote's token."""
        super().__init__(prefix, keeps_order=False)
        self._quote = quote
        self._colon = f'":" {self._gap}'

    def _words(self, value: object) -> list[str]:
        return [] if isinstance(value, str) else super()._words(value)

    def _constant(self, value: object) -> str:
        return self._quoted(literal(value)) if isinstance(value, str) else super()._constant(value)

    def _text(self, text: Text) -> str:
        return self._rule(self._quoted(self._terminal(bare_string(text.patterns, text.formats, text.least, text.most))))

    def _key(self, key: str) -> str:
        if key[:1] in ("", "}", *WHITE_SPACE) or _KEY_END.search(key):
            return self._constant(key)
        # Each colon is a lexeme, or the lexer would take the one after a shorter key for a part of this one.
        bare = " ".join(self._terminal(literal(part)) for part in re.split("(:)", key) if part)
        return self._rule(f"{bare} | {self._constant(key)}")

    def _other_key(self, key: Shape, shape: Object) -> str:
        listed = [literal(name) for name in shape.members if name]
        with_colons = f"{self._terminal(_KEY_START)} ({self._colon} {self._terminal(_KEY_REST)}?)+"
        quoted = self._quoted(self._other_than(TEXT, listed))
        return self._rule(f"{self._other_than(_KEY_START, listed)} | {with_colons} | {quoted}")

    def _quoted(self, rule: str) -> str:
        return f"{self._quote} {rule} {self._quote}"


class GemmaReader(TranslatingReader):
    """A bare key waits, with the start of its value, until its end has been seen."""

    def __init__(self, root: Shape, quote: str) -> None:
        """`quote` is the character that stands for the quote's token."""
        super().__init__(JsonReader(root, after_colon=""))
        self._quote = quote
        self._member = ""

    @property
    def place(self) -> JsonReader:
        if not self._member:
            return self._json
        key, colon, value = self._member.rpartition(":")
        return self._json.after(f"{json.dumps(key)}:{value}" if colon else '"')

    def push(self, text: str) -> tuple[str, str | None]:
        written = ""
        for count, char in enumerate(text, 1):
            piece, after = self._json.push(self._as_json(char))
            written += piece
            if after is not None:
                return written, text[count:]
        return written, None

    def _as_json(self, char: str) -> str:
        is_quote = char == self._quote
        if self._json.phase in (Phase.IN_KEY, Phase.IN_STRING):
            return '"' if is_quote else escaped(char)
        starts_key = self._json.phase is Phase.BEFORE_KEY and not is_quote and char not in WHITE_SPACE + "}"
        if not (self._member or starts_key):
            return '"' if is_quote else char
        self._member += "\x00" if is_quote else char
        end = _KEY_END.search(self._member)
        if not end:
            return ""
        key, self._member = self._member[: end.start()], ""
        return f'"{escaped(key)}"' + end[0].replace("\x00", '"')
