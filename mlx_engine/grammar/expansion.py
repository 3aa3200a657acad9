"""Refuses expressions for which llguidance would take gigabytes before it first looks at its own limits."""

import re
from collections.abc import Iterable, Iterator, Mapping

from mlx_engine.grammar.dependencies import used_first

MAX_OPTIONAL_PARTS = 5000  # one after another: they cost the square of their number
MAX_TERMINAL_LENGTH = 500_000

_IN_REGEX = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|(\()\??|([)|?*]|\{0?[,}])")
_IN_LARK = re.compile(r'//.*|""|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\])*+/?|[\w-]+|[()\[|?*]|\{0?[,}]')
_LARK_HEAD = re.compile(r'^[ \t]*+(?:[?!]*+([\w-]++)[^:\n"/|]*+:|(?=%))', re.MULTILINE)

Part = str | int  # a bracket, a bar, or a number of optional parts


def regex_excess(text: str) -> str | None:
    """What is too large about it, in words that go on from its name."""
    return _excess(0, _most_in_a_row(_regex_parts(text)))


def lark_excess(text: str) -> str | None:
    """The same, with each terminal written out."""
    _, *cut = _LARK_HEAD.split(text)
    names, bodies = cut[::2], [_IN_LARK.findall(body) for body in cut[1::2]]
    terminals = {name: index for index, name in enumerate(names) if name and name.lstrip("_")[:1].isupper()}
    uses = [[terminals[word] for word in body if word in terminals] for body in bodies]
    lengths, optionals = dict[int, int](), dict[str, int]()
    for index in used_first(dict(enumerate(uses))):  # llguidance refuses a cycle by name
        length = sum(map(len, bodies[index])) + sum(lengths[used] for used in uses[index])
        in_a_row = _most_in_a_row(_lark_parts(bodies[index], optionals))
        if excess := _excess(length * (names[index] in terminals), in_a_row):
            return excess
        if names[index] in terminals:
            lengths[index], optionals[names[index]] = length, in_a_row
    return None


def _regex_parts(text: str) -> Iterator[Part]:
    for opening, mark in _IN_REGEX.findall(text):
        yield opening or (mark if mark in (")", "|") else int(bool(mark)))


def _lark_parts(words: list[str], optionals: Mapping[str, int]) -> Iterator[Part]:
    for word in words:
        if word in ("(", ")", "|"):
            yield word
        elif word[0] == "/" and word[:2] != "//":
            yield _most_in_a_row(_regex_parts(word))
        else:
            yield optionals.get(word, int(word[0] in "[?*{" or word == '""'))


def _most_in_a_row(parts: Iterable[Part]) -> int:
    """A choice counts as one, since an alternative may be empty, and as its largest alternative."""
    best, current = [0], [0]  # for each open group
    for part in parts:
        if part == "(":
            best.append(0)
            current.append(0)
        elif part == "|":
            best[-1], current[-1] = max(best[-1], current[-1] + 1), 0
        elif part == ")" and len(best) > 1:
            within = max(best.pop(), current.pop())
            current[-1] += within
        elif isinstance(part, int):
            current[-1] += part
    return max(*best, *current)


def _excess(length: int, in_a_row: int) -> str | None:
    if length > MAX_TERMINAL_LENGTH:
        return f"has a terminal that expands to over the limit of {MAX_TERMINAL_LENGTH:,} characters."
    if in_a_row > MAX_OPTIONAL_PARTS:
        return f"has over the limit of {MAX_OPTIONAL_PARTS:,} optional parts in a row. Use a count, such as {{0,9}}."
    return None
