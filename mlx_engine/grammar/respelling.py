"""Reads a number that a model has written in a way that its schema forbids, such as 2.5e3, 1,250.50 or 12,5."""

import re
from decimal import Decimal
from typing import NamedTuple

_GROUPED = r"[1-9][0-9]{0,2}(?:,[0-9]{2})*(?:[, ][0-9]{3})+(?![0-9:])"  # pairs are Indian, as in 1,25,000
_DECIMAL_COMMA = r"[0-9]+,[0-9]+(?![0-9:]|[,.][0-9])"  # not 1,2,3, nor a number and a key
_NUMBER = re.compile(
    rf"(?:(?P<groups>{_GROUPED})(?:\.[0-9]+)?|(?P<comma>{_DECIMAL_COMMA})|(?:0|[1-9][0-9]*)(?P<point>\.[0-9]+)?)"
    r"(?P<exponent>[eE][+-]?[0-9]{1,3})?"
)
_UNFINISHED = re.compile(
    rb"[0-9]+(([, ][0-9]{2,3})*([, ][0-9]{0,3}|\.[0-9]*)?|,[0-9]+,?|[-:/_])((?<=[0-9.])[eE][+-]?[0-9]{0,3})?"
)


class Respelling(NamedTuple):
    written: str
    plain: tuple[str, ...] = ()  # spellings to try, the best first


def is_unfinished(text: bytes) -> bool:
    """Whether the next character could change what `respell` makes of it."""
    return bool(_UNFINISHED.fullmatch(text))


def respell(text: bytes, last_token: bytes) -> Respelling:
    """Of the number with which `text` starts."""
    found = _NUMBER.match(text.decode("latin-1"))
    if not (found and found.lastindex):
        return Respelling("")
    plain = re.sub("[, ]", "." if found["comma"] else "", found[0])
    value = Decimal(plain)
    in_digits = str(int(value)) if value == int(value) else f"{value:f}"
    if plain == found[0]:
        return Respelling(found[0], (in_digits,) * (text[found.end() :] == last_token))
    whole = in_digits.partition(".")[0]
    return Respelling(found[0], (plain, in_digits, whole) if found["exponent"] else (plain, whole))
