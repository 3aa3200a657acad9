"""Reads a schema's `pattern`, and rewrites it for llguidance or for Python."""

import re
from collections.abc import Callable

from llguidance import regex_to_lark

# In pieces, with each count at its most. A mask may have to follow them all at once. Where turns can end only at some
# characters, such as spaces, each text gives it a different set to follow, which costs far more.
_LARGEST_AMBIGUOUS, _LARGEST_UNEVEN = 2000, 600
_MOST_ASKED = 20

_PIECE = re.compile(
    r"""(?P<look>\(\?<?[=!]) | (?P<open>\((?:\?(?:P?<\w+>|[a-zA-Z-]*:))?) | (?P<close>\))
    | \{(?P<count>(?P<least>[0-9]{1,18})(?:,(?P<most>[0-9]{0,18}))?)\}
    | (?P<edge>\\[bB]) | (?P<back>\\[1-9][0-9]*|\\k<\w+>)
    | (?P<any>\[\^\](?=(?:\\.|[^\[\]\\])*+(?:\[(?!\])|\Z)))  # JavaScript's, unless a later bracket closes it
    | \[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\] | \\[pPxu]\{\w[^}]{0,60}\} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_RANGE = re.compile(r"\A(\{[0-9]+),[0-9]+\}")
_MEMBER = r"\\[pPxu]\{\w[^}]{0,60}\}|\\x\w\w|\\u\w{4}|\\.|."
_IN_CLASS = re.compile(
    rf"(\\[dwsDWS]|\\[pP]\{{[^}}]*\}}|\[:\w+:\])|({_MEMBER})(?:-(?!\\[dwsDWS])({_MEMBER}))?", re.DOTALL
)
_ASCII = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}


def written_out_length(pattern: str) -> int:
    """The number of pieces in a pattern once each is repeated its least number of times."""
    totals, last = [0], 0
    for piece in _PIECE.finditer(pattern):
        if piece.lastgroup in ("look", "open"):
            totals.append(0)
            continue
        if piece.lastgroup == "count":
            totals[-1] -= last
            last = min(last * max(int(piece["least"]), 1), 2**62)
        else:
            last = totals.pop() if piece.lastgroup == "close" and len(totals) > 1 else 1
        totals[-1] += last
    return sum(totals)


def has_assertions(pattern: str) -> bool:
    return any(piece.lastgroup in ("look", "edge", "back") for piece in _PIECE.finditer(pattern))


def without_assertions(pattern: str) -> str:
    """A pattern that matches all that this one does, with no look-around, word edge or back-reference."""
    kept: list[str] = []
    depth = 0  # within a look-around
    for piece in _PIECE.finditer(pattern):
        if depth or piece.lastgroup == "look":
            depth += (piece.lastgroup in ("look", "open")) - (piece.lastgroup == "close")
        elif piece.lastgroup != "edge":
            kept.append("(?s:.*)" if piece.lastgroup == "back" else _with_ascii_classes(piece[0]))
    return "".join(kept)


def without_inner_limits(pattern: str, can_split: Callable[[str, str], bool]) -> str:
    """Writes {1,30} as {1,} within an ambiguous group, where the group's own count makes it large.

    `can_split` says if a text that matches a pattern can be both one turn of a group and two.
    """

    def is_costly(group: str, size: int) -> bool:
        # Punctuation is too rare to matter.
        return can_split("^[0-9A-Za-z ]*$", group) and (size > _LARGEST_AMBIGUOUS or not can_split("^[xX7]*$", group))

    kept: list[str] = []
    starts, sizes = [0], [0]  # of each open group
    last_start = last_size = asked = 0
    for piece in _PIECE.finditer(pattern):
        if piece.lastgroup == "open":
            starts.append(len(kept))
            sizes.append(0)
        elif piece.lastgroup == "count":
            size = last_size * min(int(piece["most"] or piece["least"]), _LARGEST_AMBIGUOUS)
            if size > _LARGEST_UNEVEN and kept[-1] == ")":
                asked, loose = asked + 1, [_RANGE.sub(r"\1,}", each) for each in kept[last_start:]]
                if loose != kept[last_start:] and (asked > _MOST_ASKED or is_costly("".join(loose), size)):
                    kept[last_start:] = loose
            sizes[-1] += size - last_size
        elif piece[0] not in ("?", "*", "+"):
            is_end = piece.lastgroup == "close" and len(starts) > 1
            last_start, last_size = (starts.pop(), sizes.pop()) if is_end else (len(kept), 1)
            sizes[-1] += last_size
        kept.append(piece[0])
    return "".join(kept)


def _with_ascii_classes(piece: str) -> str:
    """In JSON Schema, \\d and \\w are ASCII. As in JavaScript, a class holds no other class or set operation."""
    if piece == "[^]":
        return "(?s:.)"
    if not (piece.startswith("[") and len(piece) > 1):
        return f"[{'^' * piece[1].isupper()}{_ASCII[piece.lower()]}]" if piece.lower() in _ASCII else piece

    def spelt(found: re.Match[str]) -> str:
        ends = ("\\" + end if end in "[]&~-^" else end for end in found.groups()[1:] if end)
        return _ASCII.get(found[1], found[1]) or "-".join(ends)

    start = 1 + piece.startswith("[^")
    return piece[:start] + _IN_CLASS.sub(spelt, piece[start:-1]) + "]"


def for_llguidance(pattern: str) -> str:
    # A class with every control character gets every escape from llguidance, even \" where it excludes that.
    converted = regex_to_lark(pattern, "dw")
    return re.sub(r"(\\.)|\[\^", lambda found: found[1] or r"[^\x00", converted)


def as_whole_match(pattern: str) -> str:
    """For a Lark terminal, which matches in full where a schema's pattern is only searched for."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.finditer(pattern):
        depth += (piece.lastgroup == "open") - (piece.lastgroup == "close")
        if piece[0] == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece[0])
    return "|".join(map(_whole_branch, branches))


def _whole_branch(pieces: list[str]) -> str:
    """An anchor within a group is dropped, which only allows more."""
    before = "" if pieces[:1] == ["^"] else "(?s:.*)"
    after = "" if pieces[-1:] == ["$"] else "(?s:.*)"
    return before + "".join(piece for piece in pieces if piece not in ("^", "$")) + after


def for_python(pattern: str) -> str:
    return "".join(map(_piece_for_python, _PIECE.finditer(pattern)))


def _piece_for_python(piece: re.Match[str]) -> str:
    if piece.lastgroup == "back" and piece[0].startswith(r"\k"):
        return r"\g" + piece[0][2:]
    if piece.lastgroup == "edge":
        return f"(?a:{piece[0]})"
    return r"\Z" if piece[0] == "$" else _with_ascii_classes(piece[0])
