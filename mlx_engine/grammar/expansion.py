"""Refuses expressions for which llguidance would take gigabytes before it first looks at its own limits."""

import contextlib
import graphlib
import re

MAX_OPTIONAL_PARTS = 5000  # a run of them costs the square of its length
MAX_TERMINAL_LENGTH = 500_000

_OPTIONAL = re.compile(r'(?<![\\(])[?*]|\{0?,|[(|]\s*[|)]|""')
_NAME = r"\b_*[A-Z][A-Z0-9_]*\b"
_USE = re.compile(rf'"(?:\\.|[^"\\\n])*+"|//.*|/(?:\\.|[^/\\\n])*+/|({_NAME})')  # outside literals and comments
_TERMINAL = re.compile(rf"^[ \t]*({_NAME})[ \t]*:(.*(?:\n\s*\|.*)*)", re.MULTILINE)


def regex_excess(text: str) -> str | None:
    """What is too large about it, in words that go on from its name."""
    return _excess(0, len(_OPTIONAL.findall(text)))


def lark_excess(text: str) -> str | None:
    """The same, with each terminal written out."""
    bodies = dict(_TERMINAL.findall(text))
    uses = {name: [used for used in _USE.findall(body) if used in bodies] for name, body in bodies.items()}
    lengths, optionals = dict[str, int](), dict[str, int]()
    order = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):  # llguidance refuses a cycle by name
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            lengths[name] = len(bodies[name]) + sum(lengths[used] for used in uses[name])
            optionals[name] = len(_OPTIONAL.findall(bodies[name])) + sum(optionals[used] for used in uses[name])
            if excess := _excess(lengths[name], optionals[name]):
                return excess
        order.done(*ready)
    return regex_excess(text)


def _excess(length: int, optional_parts: int) -> str | None:
    if length > MAX_TERMINAL_LENGTH:
        return f"has a terminal that expands to over the limit of {MAX_TERMINAL_LENGTH:,} characters."
    if optional_parts > MAX_OPTIONAL_PARTS:
        return f"has over the limit of {MAX_OPTIONAL_PARTS:,} optional parts. Use a count, such as {{0,9}}."
    return None
