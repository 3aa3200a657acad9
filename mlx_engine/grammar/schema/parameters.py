"""Qwen's XML notation for a call's arguments: its rules, and the type that a value's text has."""

import json
from typing import Any

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.lark import TEXT, literal
from mlx_engine.grammar.schema.numbers import Number, as_fraction
from mlx_engine.grammar.schema.rules import Entry, Rules
from mlx_engine.grammar.schema.shapes import Array, Constant, Object, Option, Shape, Text

# A value ends only where the next tag of the call starts, so a string may hold "</parameter>". Whichever tag that is,
# a key then means another argument, and ">" the end.
NEXT_TAG = r"[ \t\n]{0,8}<(parameter=|\/function)"
END = r"<\/parameter>" + NEXT_TAG
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the template writes them in earlier calls


class ParameterRules(Rules):
    """The arguments have no commas or braces. A value that is not a string is left to JSON's rules."""

    def __init__(self, prefix: str) -> None:
        super().__init__(prefix, keeps_order=False)
        self._comma, self._json = "", Rules(f"{prefix}_json", keeps_order=False)
        self._json.lines = self.lines
        self._end = self._terminal(rf"/\n?{END}/")

    def add(self, root: Shape) -> str:
        options = " | ".join(self._arguments(_as_object(option)) for option in root.options)
        return self._rule(f"/{NEXT_TAG}/ ({options})")

    def _arguments(self, shape: Object) -> str:
        if unwritable := [key for key in shape.members if "\n" in key or key[:1] in ("", ">")]:
            raise GrammarError(f"This model cannot write the key {unwritable[0]!r}. Rename it.")
        tags = {key: literal(f"{key}>\n") for key in shape.members}
        listed = ((key, value) for key, value in shape.members.items() if value.options)
        entries = [Entry(f"{tags[key]} {self._value(value)}", key in shape.required) for key, value in listed]
        free = r"/[^>\n][^\n]*>\n/" + f" & ~({' | '.join(tags.values())})" * bool(tags)
        values = [self._value(value) for key, value in shape.others if key.options and value.options]
        other = self._rule(f"{self._terminal(free)} ({' | '.join(values)})") if values else None
        return self._entries(entries, other, shape.least, shape.most)

    def _value(self, shape: Shape) -> str:
        """With its end."""
        constants = [option.value for option in shape.options if isinstance(option, Constant)]
        words = [literal(str(value)) for value in constants if isinstance(value, str | bool | None)]
        if texts := [option for option in shape.options if isinstance(option, Text)]:
            if len(texts) + len(words) < len(shape.options) or any(text.most is None for text in texts):
                return self._up_to_end(TEXT)  # it covers every other spelling too
            words += [literal(json.dumps(value)) for value in constants if isinstance(value, bool | None)]
            words += [f"/(?s:.){{{text.least},{text.most}}}/" for text in texts]
            return self._up_to_end(f'({" | ".join(words)}) "\\n"')
        bodies = [self._terminal(f"({' | '.join(words)}) {self._end}")] if words else []
        if others := [option for option in shape.options if not _is_text(option)]:
            bodies.append(f"{self._json.add(Shape(others))} {self._end}")
        return self._rule(" | ".join(bodies))

    def _up_to_end(self, text: str) -> str:
        if (key := ("lazy", text)) not in self._names:
            self.lines.append(f"{self._name(key)}[lazy]: {text} /{END}/")
        return self._names[key]


def is_always_text(root: Shape, key: str) -> bool:
    return all(map(_is_text, _options(root, key)))


def as_json(root: Shape, key: str, text: str) -> str:
    """Where a string may stand too, the text is one unless it reads as a value of another allowed type."""
    options, spelt = _options(root, key), _PYTHON.get(text, text)
    try:
        value = json.loads(spelt, parse_constant=str)
    except (ValueError, RecursionError):
        value = text
    is_listed = any(isinstance(option, Constant) and option.value == text for option in options)
    is_other = not (is_listed or isinstance(value, str)) and any(_has_type_of(value, option) for option in options)
    return spelt if is_other else json.dumps(text, ensure_ascii=False)


def _as_object(option: Option) -> Object:
    if isinstance(option, Object):
        return option
    assert isinstance(option, Constant)
    members = {key: Shape([Constant(value)]) for key, value in option.value.items()}
    return Object(members, frozenset(members), (), 0, None)


def _options(root: Shape, key: str) -> list[Option]:
    return [option for each in root.options for value in _as_object(each).values_of(key) for option in value.options]


def _is_text(option: Option) -> bool:
    return isinstance(option, Text) or (isinstance(option, Constant) and isinstance(option.value, str))


def _has_type_of(value: Any, option: Option) -> bool:
    if isinstance(option, Constant):
        return bool(option.value == value) and isinstance(option.value, bool) == isinstance(value, bool)
    if isinstance(option, Number):
        low, high = (option.floats or (1, 0)) if type(value) is float else option.integers
        return (
            type(value) in (int, float)
            and low <= value <= high
            and not (option.step and as_fraction(value) % option.step)
        )
    return isinstance(value, list if isinstance(option, Array) else dict) and not isinstance(option, Text)
