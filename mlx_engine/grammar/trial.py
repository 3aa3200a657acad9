"""Lets a model write a valid answer in its own spelling, without ever pushing it into a rare one.

Between 0 and 1, "8.5" must be allowed, as the start of 8.5e-05. But a model that means 8.5, or 85, would then be
forced to add the exponent. So such tokens are on trial: they are held back, and the model goes on with no mask. If
it does not finish the spelling by itself, they are taken back, and it chooses again among the plain spellings.

An integer that it writes as 2.5e3 or 3.0 is taken back too, and the next masks lead it through 2500 or 3. So is a
marker such as <think> that it writes as one token within a text: the next masks lead it through the characters.

Where it ends a number with something forbidden, such as a line break, the number still ends. A plain mask would often
leave another digit as the likeliest token.
"""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np

from mlx_engine.errors import GrammarError
from mlx_engine.grammar.matcher import Mask, Matcher
from mlx_engine.text.vocabulary import THINK_TAGS

LONGEST_TRIAL = 64  # tokens, or characters of a number
_LAST_NUMBER = re.compile(rb"[0-9][0-9.]*([eE][+-]?[0-9]*)?\Z")
_NUMBER = re.compile(rb"(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_UNFINISHED = re.compile(rb"[0-9]+(,|(?=[.eE])(\.[0-9]*)?([eE][+-]?[0-9]{0,3})?)")
_IS_MEANT = re.compile(rb"[0-9][eE][+-]?[0-9]|:")  # an exponent, or the end of a key in Gemma 4's notation
_THOUSANDS = re.compile(rb"[0-9]+,[0-9]")


class Masks(NamedTuple):
    allowed: Mask | None = None
    instead: Mask | None = None  # where given, these alone stand in for a token that is not allowed


class Trial:
    def __init__(self, full: Matcher, plain: Matcher | None, has_numbers: bool) -> None:
        """The caller advances `full`, by the tokens that are taken. `plain` is the same grammar with no detours."""
        self._full, self._plain, self._table, self._has_numbers = full, plain, full.table, has_numbers
        self._number = b""  # with which the taken tokens end
        self._held: list[int] = []
        self._led: list[int] = []  # the tokens that come next
        self._has_failed = self._ends_number = False
        self._has_begun = False  # with more than white space

    @property
    def may_go_on(self) -> bool:
        """Whether a reply that the grammar calls finished may be the start of another integer, as in 0.5e3 or 50e-1."""
        return self._has_numbers and self._number.endswith(b"0")

    def judge(self, token: int) -> Literal["take", "hold", "undo"]:
        """What to do with a token, and with those that are held."""
        self._has_failed = False
        self._ends_number &= self._led[:1] == [token]
        self._led = self._led[1:] if self._led[:1] == [token] else []
        if not self._held and self._usual.count_allowed([token]):
            if self._plain:
                self._plain.accept(token)
            found = _LAST_NUMBER.search((self._number + self._table.bytes[token])[-LONGEST_TRIAL:])
            self._number = found[0] if found else b""
            self._has_begun |= bool(self._table.bytes[token].strip())
            return "take"
        if not self._held and token in self._table.spellings:
            self._led, self._has_failed = self._as_text(token), True
            return "undo"
        self._held.append(token)
        written = self._number + b"".join(self._table.bytes[each] for each in self._held)
        if self._full.count_allowed(self._held) == len(self._held):
            if len(self._held) < LONGEST_TRIAL and not _IS_MEANT.search(written):
                return "hold"
            self._plain, self._held, self._number = None, [], b""  # it cannot follow the reply from here
            return "take"
        if len(written) < LONGEST_TRIAL and _UNFINISHED.fullmatch(written):
            return "hold"
        self._led, self._held, self._has_failed = self._as_integer(written, token), [], True
        self._ends_number = self._number[-1:].isdigit() and not _THOUSANDS.match(written)
        return "undo"

    def masks(self) -> Masks:
        if self._held:
            return Masks()
        if not (self._has_failed or self._led):
            return self.widened(self._full.mask(), self._number)
        mask = self._usual.mask()
        if self._led and mask[self._led[0]]:
            return Masks(np.arange(len(mask)) == self._led[0])
        ends = self._ends_of_number(mask) if self._ends_number else None
        return Masks(mask if ends is None else ends)

    def widened(self, mask: Mask, before: bytes) -> Masks:
        """Within a text, the model may try a marker. After a number's digit, it may try a point or an exponent."""
        table, tried, ends = self._table, self._markers_within(mask), None
        if self._has_numbers and before[-1:].isdigit() and not mask[table.matching(rb'".*')].any():  # not a string's
            ends = self._ends_of_number(mask)
            tried.extend(table.matching(rb"\.[0-9]*|[eE][+-]?[0-9]*"))
            if mask[table.eos_ids].any():
                tried.extend(table.matching(rb","))  # as in 1,000
        if tried and not mask[tried].all():
            mask = mask.copy()
            mask[tried] = True
        return Masks(mask, ends)

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of `tokens` could come next with no trial."""
        return 0 if self._held or self._led else self._usual.count_allowed(tokens)

    @property
    def _usual(self) -> Matcher:
        return self._plain or self._full

    def _ends_of_number(self, mask: Mask) -> Mask | None:
        """None unless the number can both end here and go on."""
        ends, going_on = mask.copy(), self._table.matching(rb"[0-9.].*|[eE][+-]?[0-9]*")
        ends[going_on] = False
        return ends if ends.any() and mask[going_on].any() else None

    def _markers_within(self, mask: Mask) -> list[int]:
        """Those whose characters could start here. A call within reasoning should end the reasoning first."""
        table = self._table
        markers = {table.bytes[row].decode(): row for row in table.spellings}
        if THINK_TAGS[1] in markers and mask[markers[THINK_TAGS[1]]]:
            markers.pop("<tool_call>", None)
        return [row for row in markers.values() if mask[table.spellings[row][0]]]

    def _as_text(self, marker: int) -> list[int]:
        """Its characters, if they fit. At the start of a reply, <think> is meant as a marker."""
        tokens, is_tag = self._table.spellings[marker], self._table.bytes[marker].decode() in THINK_TAGS
        return tokens if (self._has_begun or not is_tag) and self._usual.count_allowed(tokens) == len(tokens) else []

    def _as_integer(self, written: bytes, last: int) -> list[int]:
        """The tokens that finish the number in digits alone, and then `last`, with which the model ended it."""
        found = _NUMBER.match(written)
        if not (self._number.isdigit() and found and found.lastindex):
            return []
        value, taken = Decimal(found[0].decode()), self._number.decode()
        if value != int(value) or written[found.end() :] != self._table.bytes[last]:
            return []
        if not (digits := str(int(value))).startswith(taken):
            raise GrammarError(f"The model wrote an integer as {found[0].decode()}. Ask for it in digits alone.")
        tokens = self._table.encode(digits[len(taken) :]) if digits != taken else []
        return [*tokens, last] if self._usual.count_allowed(tokens) == len(tokens) else []
