"""The public Grammar: checked when it is made, and compiled once for each model that it meets."""

import json
import math
import re
import reprlib
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from llguidance import regex_to_lark

from mlx_engine.errors import BrokenSchemaError, GrammarError, one_line
from mlx_engine.grammar import lark
from mlx_engine.grammar.expansion import regex_excess
from mlx_engine.grammar.gbnf import nodes, parser
from mlx_engine.grammar.gbnf.matcher import GbnfMatcher
from mlx_engine.grammar.gbnf.source import Gbnf
from mlx_engine.grammar.gbnf.translation import as_terminal, translate
from mlx_engine.grammar.lark_matcher import LarkMatcher
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.grammar.tokens import TokenTable

if TYPE_CHECKING:
    from mlx_engine.grammar.schema.schema import JsonSchema

MAX_CHARACTERS = 500_000

Schema = type | Mapping[str, Any] | bool


class Grammar:
    """A constraint on a whole reply. Make one with a class method; share it between requests and threads."""

    def __init__(self, source: lark.Lark | Gbnf, schema: "JsonSchema | None" = None, model: Any = None) -> None:
        self.source = source
        self.schema, self._model = schema, model
        self._compiled: weakref.WeakKeyDictionary[TokenTable, Matcher] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        if isinstance(source, lark.Lark) and not self._by_bytes.is_satisfied:
            try:
                self._by_bytes.fork().mask()
            except GrammarError as error:
                raise GrammarError("No text can match the constraint. Loosen it.") from error

    @classmethod
    def gbnf(cls, text: str) -> Self:
        """From llama.cpp's GBNF."""
        return cls(translate(parser.parse(_checked_text("grammar", text))))

    @classmethod
    def json_schema(cls, source: Schema) -> "Grammar":
        """From a JSON Schema or a pydantic model. A reply's text is spaced as json.dumps does."""
        model: Any = source if isinstance(source, type) and hasattr(source, "model_json_schema") else None
        if model is None and not isinstance(source, Mapping | bool):
            raise GrammarError(f"A schema must be a dict or a pydantic model, not {reprlib.repr(source)}.")
        try:
            document = _models().model_schema(model) if model else source
            text = json.dumps(document, ensure_ascii=False, allow_nan=False, default=_plain_mapping)
        except (TypeError, ValueError, RuntimeError) as error:
            raise GrammarError(f"The schema cannot be written as JSON ({one_line(error)}).") from error
        return _schema_grammar(_checked_text("schema", text), model)

    @classmethod
    def regex(cls, pattern: str) -> Self:
        """From a regular expression that the whole reply must match. `\\d` is ASCII."""
        if excess := regex_excess(_checked_text("regex", pattern)):
            raise GrammarError(f"The regex {excess}")
        converted = regex_to_lark(pattern, "d")
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise GrammarError("The regex ends in a lone backslash. Double it.")
        return cls(lark.Lark(lark.NO_FORCING + (f"\nstart: /{converted}/" if pattern else '\nstart: ""')))

    @classmethod
    def choice(cls, strings: Iterable[str]) -> Self:
        """Exactly one of `strings`."""
        options = list(strings) if isinstance(strings, Iterable) and not isinstance(strings, str | Mapping) else []
        if not options or not all(isinstance(option, str) for option in options):
            raise GrammarError(f"A choice needs a list of one or more strings, not {reprlib.repr(strings)}.")
        _checked_text("choice", "".join(options))
        return cls(as_terminal(nodes.choice(nodes.literal(map(ord, option)) for option in options)))

    def matches(self, text: str) -> bool:
        """Whether `text` is a complete reply. Needs no model."""
        return self.first_mismatch(text) is None

    def first_mismatch(self, text: str) -> int | None:
        """The offset of the first character that does not fit, `len(text)` if it ends early, or None.

        A value that fails a check of the whole, such as uniqueItems, fails at its last character.
        """
        try:
            return self.locate_mismatch(text)
        except BrokenSchemaError:
            return len(text) - 1

    def locate_mismatch(self, text: str, seconds: float = math.inf) -> int | None:
        """`first_mismatch`, but a failed check of the whole is raised, with its reason. So is taking over `seconds`."""
        if not isinstance(text, str):
            raise GrammarError(f"Only text can match a grammar, not {reprlib.repr(text)}.")
        if any(isinstance(token, int) for token in self.source.tokens):
            raise GrammarError("Token ids mean nothing without a model, so text cannot be checked against them.")
        pattern = "|".join(re.escape(str(name)) for name in self.source.tokens) or "(?!)"
        matcher, offset, deadline = self._for_text.fork(), 0, time.thread_time() + seconds
        for index, piece in enumerate(re.split(f"({pattern})", text)):
            if not (index % 2 and matcher.accept_prefix([256 + self.source.tokens.index(piece)])):
                data = piece.encode(errors="surrogatepass")
                if (taken := matcher.accept_prefix(list(data), deadline)) < len(data):
                    return offset + len(data[:taken].decode(errors="ignore"))
            offset += len(piece)
        if not matcher.is_satisfied:
            return offset
        if self.schema:
            self.schema.value(text, "The text", cure="")
            if (order := self.schema.key_order()) and (ordered := order.push(text, final=True)) != text:
                return next(index for index, char in enumerate(text) if char != ordered[index])
        return None

    def parse(self, text: str) -> Any:
        """A reply under a schema as its pydantic object or JSON value."""
        if self.schema is None:
            raise GrammarError("Only a reply under a schema can be parsed. Read its `text`.")
        try:
            return _models().parse(self._model, text) if self._model else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise GrammarError(f"The reply fits the schema but could not be parsed: {one_line(error)}") from error

    def compile(self, table: TokenTable) -> Matcher:
        """A matcher to `fork` for each reply. Replies in flight go on while it is built."""
        with self._lock:
            if table not in self._compiled:
                matcher = self._matcher(table)
                matcher.prepare()
                self._compiled[table] = matcher
            return self._compiled[table]

    @cached_property
    def _by_bytes(self) -> Matcher:
        """With no model, each token that is named stands for its own spelling."""
        return self._matcher(TokenTable.of_bytes(self.source.tokens))

    @cached_property
    def _for_text(self) -> Matcher:
        """A schema's mask leaves white space to the model, but a finished text has one spelling."""
        if self.schema is None:
            return self._by_bytes
        return LarkMatcher(_schema_lark(self.schema, is_for_text=True), TokenTable.of_bytes())

    def _matcher(self, table: TokenTable) -> Matcher:
        return (
            LarkMatcher(self.source, table) if isinstance(self.source, lark.Lark) else GbnfMatcher(self.source, table)
        )


@lru_cache(maxsize=32)  # `schema=Person` on each of many requests compiles once
def _schema_grammar(text: str, model: Any) -> Grammar:
    from mlx_engine.grammar.schema.schema import JsonSchema  # slow to import, and most requests have no schema

    schema = JsonSchema(json.loads(text))
    return Grammar(_schema_lark(schema, is_for_text=False), schema, model)


def _schema_lark(schema: "JsonSchema", is_for_text: bool) -> lark.Lark:
    from mlx_engine.grammar.schema.rules import Rules  # slow to import

    rules = Rules("value", keeps_order=True, is_for_text=is_for_text)
    start = f"start: {rules.add(schema.root)}"
    options = [] if schema.may_force else [lark.NO_FORCING]
    return lark.Lark("\n".join([*options, start, *rules.lines]))


def _models() -> Any:
    return import_module("mlx_engine.grammar.schema.models")  # slow to import, and a dict does not need it


def _plain_mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {reprlib.repr(value)}")


def _checked_text(what: str, text: Any) -> str:
    if not isinstance(text, str):
        raise GrammarError(f"A {what} must be text, not {reprlib.repr(text)}.")
    if len(text) > MAX_CHARACTERS:
        raise GrammarError(f"The {what} has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GrammarError(f"The {what} has a lone surrogate at offset {error.start}. Remove it.") from None
    return text
