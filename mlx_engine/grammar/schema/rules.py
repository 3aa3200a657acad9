"""Writes shapes as Lark rules for JSON. A subclass may write another notation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_engine.grammar.lark import literal
from mlx_engine.grammar.schema.numbers import Number, other_spellings
from mlx_engine.grammar.schema.shapes import Array, Constant, Object, Option, Shape, Text
from mlx_engine.grammar.schema.spacing import GAP
from mlx_engine.grammar.schema.strings import string_rule

_BITS = 64  # in a rule's parameter
# One character of a JSON string: itself, an escape, or the two escapes of a surrogate pair.
_CHARACTER = (
    r'([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)


@dataclass(frozen=True)
class Entry:
    """Something that a list or an object holds at most once."""

    rule: str
    is_required: bool


class Rules:
    """Collects the rules of any number of schemas in `lines`. Their names start with `prefix`.

    With `keeps_order`, the required keys come in the schema's order. An optional key may come at any point: were it
    forbidden, its value would be lost.

    By default the rules are for a model, which chooses its own white space. With `is_for_text` they are for a
    finished text, spaced as json.dumps does.
    """

    def __init__(self, prefix: str, keeps_order: bool, is_for_text: bool = False) -> None:
        self.lines: list[str] = []
        self._prefix, self._keeps_order, self._is_for_text = prefix, keeps_order, is_for_text
        self._names: dict[Any, str] = {}
        self._pending: list[Shape] = []
        if is_for_text:
            self._gap, self._comma, self._colon = "", '", "', '": "'
        else:
            # No gap comes before a comma: a model that writes one means to close, and would go astray if it could not.
            self._gap = f"{GAP}?"
            self._comma, self._colon = f'"," {self._gap}', f'{self._gap} ":" {self._gap}'

    def add(self, root: Shape) -> str:
        """Gives the name of the rule for `root`."""
        name = self._shape(root)
        while self._pending:
            shape = self._pending.pop()
            # One terminal for a whole enum, which may be long.
            constants = [option.value for option in shape.options if isinstance(option, Constant)]
            words = [word for value in constants for word in self._words(value)]
            bodies = [self._terminal(" | ".join(words))] if words else []
            if spellings := other_spellings(constants):
                bodies.append(self._spelt_number(self._terminal(spellings[0]), spellings[1]))
            bodies += [self._constant(value) for value in constants if not self._words(value)]
            bodies += [self._option(option) for option in shape.options if not isinstance(option, Constant)]
            self.lines.append(f"{self._names[shape]}: {' | '.join(bodies)}")
        return name

    def _name(self, key: Any) -> str:
        return self._names.setdefault(key, f"{self._prefix}{len(self._names)}")

    def _shape(self, shape: Shape) -> str:
        if shape not in self._names:
            self._pending.append(shape)
        return self._name(shape)

    def _rule(self, body: str) -> str:
        if body not in self._names:
            self.lines.append(f"{self._name(body)}: {body}")
        return self._names[body]

    def _terminal(self, body: str) -> str:
        if (key := ("terminal", body)) not in self._names:
            self.lines.append(f"{self._name(key).upper()}: {body}")
        return self._names[key].upper()

    def _option(self, option: Option) -> str:
        if isinstance(option, Array):
            return self._array(option)
        if isinstance(option, Object):
            return self._object(option)
        if option not in self._names:
            assert not isinstance(option, Constant)
            self._names[option] = self._number(option) if isinstance(option, Number) else self._text(option)
        return self._names[option]

    def _words(self, value: Any) -> list[str]:
        """A constant's spellings, if it is a single lexeme."""
        if isinstance(value, list | dict):
            return []
        spellings = [json.dumps(value, ensure_ascii=False), json.dumps(value)]
        spellings += [str(int(value))] if isinstance(value, float) and value.is_integer() else []
        return list(map(literal, dict.fromkeys(spellings)))

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            return self._enclosed("[", f" {self._comma} ".join(map(self._constant, value)), "]")
        if isinstance(value, dict):
            members = (f"{self._key(key)} {self._colon} {self._constant(item)}" for key, item in value.items())
            entries = [Entry(member, True) for member in members]
            return self._enclosed("{", self._entries(entries, None, 0, None, self._keeps_order), "}")
        return self._terminal(" | ".join(self._words(value)))

    def _enclosed(self, opening: str, body: str, closing: str) -> str:
        return f'"{opening}" {self._gap} {body} {self._gap} "{closing}"'

    def _number(self, number: Number) -> str:
        plain, scientific = number.plain(), number.scientific()
        if plain.startswith("%json"):
            body = self._rule(plain) + r" /\.0+/?" * bool(number.floats)
        else:
            body = self._terminal(plain)
        return self._spelt_number(body, scientific, is_free=number.is_free)

    def _spelt_number(self, plain: str, scientific: str | None, is_free: bool = False) -> str:
        """Within bounds, a mask has no exponents: it would push a model that means 8.5 on to 8.5e-1.

        A model that does mean an exponent still gets its value: see steering.py.
        """
        has_exponents = is_free or self._is_for_text
        return self._rule(f"{plain} | {self._terminal(scientific)}" if scientific and has_exponents else plain)

    def _text(self, text: Text) -> str:
        if text.has_form:
            return self._rule(string_rule(text.patterns, text.formats, text.least, text.most))
        return self._terminal(f'/"{_CHARACTER}{_count(text.least, text.most)}"/')

    def _array(self, array: Array) -> str:
        choices = array.rest.options
        is_set = array.is_unique and not array.first and 0 < len(choices) <= _BITS
        if is_set and len(values := [c.value for c in choices if isinstance(c, Constant)]) == len(choices):
            entries = [Entry(self._constant(value), False) for value in values]
            return self._enclosed("[", self._entries(entries, None, array.least, array.most), "]")
        first = array.first[: next((i for i, s in enumerate(array.first) if not s.options), None)][: array.most]
        body, count = '""', len(first)
        if count == len(array.first) and choices and count != array.most:
            least, most = array.least - count, array.most and array.most - count
            body = self._repeated(self._shape(array.rest), least, most, follows=count > 0)
        for index in reversed(range(count)):
            item = f"{self._comma * (index > 0)} {self._shape(first[index])} {self._rule(body)}"
            body = item if index < array.least else f'{item} | ""'
        return self._enclosed("[", self._rule(body), "]")

    def _repeated(self, item: str, least: int, most: int | None, follows: bool) -> str:
        """`follows` puts a comma before the first item too."""
        if most == 0:
            return '""'
        if follows:
            return f"({self._comma} {item}){_count(least, most)}"
        return f"({item} {self._repeated(item, least - 1, most and most - 1, True)}){'?' * (least <= 0)}"

    def _object(self, shape: Object) -> str:
        entries = [
            Entry(f"{self._key(key)} {self._colon} {self._shape(value)}", key in shape.required)
            for key, value in shape.members.items()
            if value.options
        ]
        others = [
            f"{self._other_key(key, shape)} {self._colon} {self._shape(value)}"
            for key, value in shape.others
            if key.options and value.options
        ]
        other = self._rule(" | ".join(others)) if others else None
        return self._enclosed("{", self._entries(entries, other, shape.least, shape.most, self._keeps_order), "}")

    def _key(self, key: str) -> str:
        return self._constant(key)

    def _other_key(self, key: Shape, shape: Object) -> str:
        if key.options != [Text()]:
            return self._shape(key)
        return self._other_than(self._option(Text()), [word for name in shape.members for word in self._words(name)])

    def _other_than(self, terminal: str, taken: list[str]) -> str:
        return self._terminal(f"{terminal} & ~({' | '.join(taken)})" if taken else terminal)

    def _entries(
        self, entries: Sequence[Entry], other: str | None, least: int, most: int | None, keeps_order: bool = False
    ) -> str:
        """Entries with commas between. `other` may come any number of times.

        A rule's parameter has a bit for each entry that has been written. Required entries that come in order need
        none: each leads to the next stage. Entries past the 64 bits may repeat, which is then an error in the reply.
        """
        in_order = [entry for entry in entries if entry.is_required][0 if keeps_order else _BITS :]
        if len(in_order) == len(entries):
            count = len(entries)
            more = self._repeated(other, least - count, most and most - count, count > 0) if other else '""'
            return self._rule(f" {self._comma} ".join(entry.rule for entry in entries) + f" {more}")
        ordered = set(in_order)
        loose = sorted((entry for entry in entries if entry not in ordered), key=lambda entry: not entry.is_required)
        bits = {entry: bit for bit, entry in enumerate(loose[:_BITS])}
        is_counted = not other and len(loose) <= _BITS
        counts = (least - len(in_order), None if most is None else most - len(in_order)) if is_counted else (0, None)
        name = self._name(object())
        for stage in range(len(in_order) + 1):
            is_last = stage == len(in_order)
            repeatable = [entry.rule for entry in loose[_BITS:]]
            repeatable += [other] if other and (is_last or not keeps_order) else []
            free = self._rule(" | ".join(repeatable)) if repeatable else None
            onward = None if is_last else f"{in_order[stage].rule} {name}_{stage + 1}_after::_"
            self._stage(f"{name}_{stage}", bits, free, onward, *counts)
        may_be_empty = not (least or any(entry.is_required for entry in entries))
        return self._rule(f"{name}_0_next::0" + ' | ""' * may_be_empty) if most != 0 else '""'

    def _stage(
        self, name: str, bits: dict[Entry, int], free: str | None, onward: str | None, least: int, most: int | None
    ) -> None:
        """Two rules: the next entry, and what may follow one. `onward` is the entry that leads to the next stage."""
        has_room = [] if most is None or most >= _BITS else [f"bit_count_lt(_, {most})"]
        entries = [
            f"{entry.rule} {name}_after::set_bit({bit}){_if([f'bit_clear({bit})', *has_room])}"
            for entry, bit in bits.items()
        ]
        entries += filter(None, [free and f"{free} {name}_after::_", onward])
        # A comma is allowed only while something is left to follow it.
        has_more = [] if free or onward else [f"not(is_ones([0:{len(bits)}]))", *has_room]
        follows = f"{self._comma} {name}_next::_{_if(has_more)}"
        if not onward:
            required = sum(entry.is_required for entry in bits)
            is_whole = [f"is_ones([0:{required}])"] * (required > 0)
            follows += ' | ""' + _if([*is_whole, f"bit_count_ge(_, {min(max(least, 0), len(bits))})"])
        self.lines += [f"{name}_next::_: {' | '.join(entries)}", f"{name}_after::_: {follows}"]


def _count(least: int, most: int | None) -> str:
    return f"{{{max(least, 0)},{'' if most is None else most}}}"


def _if(conditions: list[str]) -> str:
    return " %if " + _all(conditions) if conditions else ""


def _all(conditions: list[str]) -> str:
    return conditions[0] if len(conditions) == 1 else f"and({conditions[0]}, {_all(conditions[1:])})"
