"""Strings under a `pattern` or `format`: the rule for their mask, and a test of them that cannot hang."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import regex
from llguidance import LLMatcher, regex_to_lark

from mlx_engine.errors import GrammarError, one_line
from mlx_engine.grammar.lark import NO_FORCING, Lark
from mlx_engine.grammar.matcher import Matcher, TokenTable

FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
MAX_PATTERN_LENGTH = 100_000  # of a pattern with its counts written out

# llguidance's formats allow the year 0, 29 February of any year and second 60, which Python cannot parse.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MONTH_AND_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
REAL_DATE = f"({_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_REAL_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_STRICTER = {"date": f"^{REAL_DATE}", "time": f"^{_REAL_TIME}", "date-time": f"^{REAL_DATE}[Tt]{_REAL_TIME}"}
# Its ipv6 lacks the addresses that end in an IPv4 one.
_BYTE, _GROUP = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]{1,4}"
_GAPS = "|".join(f"({_GROUP}:){{{count}}}:({_GROUP}:){{0,{5 - count}}}" for count in range(1, 6))
_IPV6_WITH_IPV4 = rf"^(({_GROUP}:){{6}}|::({_GROUP}:){{0,5}}|{_GAPS})({_BYTE}\.){{3}}{_BYTE}$"

_PIECE = re.compile(
    r"""(?P<look>\(\?<?[=!]) | (?P<open>\((?:\?(?:P?<\w+>|[a-zA-Z-]*:))?) | (?P<close>\))
    | \{(?P<count>[0-9]{1,18})(?:,[0-9]*)?\} | (?P<edge>\\[bB]) | (?P<back>\\[1-9][0-9]*|\\k<\w+>)
    | (?P<any>\[\^\](?=(?:\\.|[^\[\]\\])*+(?:\[(?!\])|\Z)))  # JavaScript's, unless a later bracket closes it
    | \[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\] | \\[pPxu]\{\w[^}]{0,60}\} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_MEMBER = r"\\[pPxu]\{\w[^}]{0,60}\}|\\x\w\w|\\u\w{4}|\\.|."
_IN_CLASS = re.compile(
    rf"(\\[dwsDWS]|\\[pP]\{{[^}}]*\}}|\[:\w+:\])|({_MEMBER})(?:-(?!\\[dwsDWS])({_MEMBER}))?", re.DOTALL
)
_ASCII = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}


@dataclass(frozen=True)
class Pattern:
    held: str | None  # what a mask can hold of it: all of it, or a pattern that allows more
    backtracker: Any  # only where the mask cannot hold all of it
    length: int  # no less than that of the shortest match

    def is_found_in(self, text: str, seconds: float) -> bool:
        """Raises TimeoutError if that cannot be settled in time."""
        if self.held is not None and not is_allowed(text, (self.held,), ()):
            return False
        return not self.backtracker or bool(self.backtracker.search(text, timeout=seconds, concurrent=True))


@lru_cache(maxsize=1024)
def read_pattern(source: str) -> Pattern:
    """An error's message goes on from "The pattern ..."."""
    pieces = list(_PIECE.finditer(source))
    if (length := written_out_length(source)) > MAX_PATTERN_LENGTH:
        raise GrammarError(f"repeats to over the limit of {MAX_PATTERN_LENGTH:,} characters. Use * or +.")
    held = _for_llguidance(_without_assertions(pieces))
    is_held = not LLMatcher.validate_grammar(f"start: {string_rule((held,), ())}")
    if is_held and not any(piece.lastgroup in ("look", "edge", "back") for piece in pieces):
        return Pattern(held, None, length)
    try:
        backtracker = regex.compile("".join(map(_for_python, pieces)), cache_pattern=False)
    except (regex.error, RecursionError, OverflowError) as error:
        raise GrammarError(f"is not a regular expression ({one_line(error)}).") from None
    return Pattern(held if is_held else None, backtracker, length)


def written_out_length(pattern: str) -> int:
    """The number of pieces in a pattern once each is repeated its least number of times."""
    totals, last = [0], 0
    for piece in _PIECE.finditer(pattern):
        if piece.lastgroup in ("look", "open"):
            totals.append(0)
            continue
        if piece.lastgroup == "count":
            totals[-1] -= last
            last = min(last * max(int(piece["count"]), 1), 2**62)
        else:
            last = totals.pop() if piece.lastgroup == "close" and len(totals) > 1 else 1
        totals[-1] += last
    return sum(totals)


def string_rule(patterns: tuple[str, ...], formats: tuple[str, ...], least: int = 0, most: int | None = None) -> str:
    """The body of a Lark rule for a JSON string. `patterns` are held ones."""
    stricter = [_STRICTER[name] for name in formats if name in _STRICTER]
    parts = [*({"pattern": pattern} for pattern in (*patterns, *stricter)), *map(_format, formats)]
    lengths = {"minLength": least} | ({} if most is None else {"maxLength": most})
    return json_rule({"type": "string", "allOf": parts, **lengths})


def _format(name: str) -> dict[str, Any]:
    return {"anyOf": [{"format": name}, {"pattern": _IPV6_WITH_IPV4}]} if name == "ipv6" else {"format": name}


def json_rule(schema: dict[str, Any]) -> str:
    """Leaves a string or a number to llguidance's own reading of JSON Schema."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})


def is_allowed(text: str, patterns: tuple[str, ...], formats: tuple[str, ...]) -> bool:
    """In time that is linear in the text, whatever the patterns."""
    data = json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f").encode(errors="surrogatepass")
    matcher = _matcher(patterns, formats).fork()
    return matcher.accept_prefix(list(data)) == len(data) and matcher.is_satisfied


@lru_cache(maxsize=256)
def _matcher(patterns: tuple[str, ...], formats: tuple[str, ...]) -> Matcher:
    return Matcher(Lark(f"{NO_FORCING}\nstart: {string_rule(patterns, formats)}"), TokenTable.of_bytes())


def _without_assertions(pieces: list[re.Match[str]]) -> str:
    """A pattern that matches all that this one does, with no look-around, word edge or back-reference."""
    kept: list[str] = []
    depth = 0  # within a look-around
    for piece in pieces:
        if depth or piece.lastgroup == "look":
            depth += (piece.lastgroup in ("look", "open")) - (piece.lastgroup == "close")
        elif piece.lastgroup != "edge":
            kept.append("(?s:.*)" if piece.lastgroup == "back" else _with_ascii_classes(piece[0]))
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


def _for_llguidance(pattern: str) -> str:
    # A class with every control character gets every escape from llguidance, even \" where it excludes that.
    converted = regex_to_lark(pattern, "dw")
    return re.sub(r"(\\.)|\[\^", lambda found: found[1] or r"[^\x00", converted)


def _for_python(piece: re.Match[str]) -> str:
    if piece.lastgroup == "back" and piece[0].startswith(r"\k"):
        return r"\g" + piece[0][2:]
    if piece.lastgroup == "edge":
        return f"(?a:{piece[0]})"
    return r"\Z" if piece[0] == "$" else _with_ascii_classes(piece[0])
