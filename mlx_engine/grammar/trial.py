"""Lets a model write a valid answer in its own spelling, without ever pushing it into a rare one.

Between 0 and 1, "8.5" must be allowed, as the start of 8.5e-05. But a model that means 8.5, or 85, would then be
forced to add the exponent. So such tokens are on trial: they are held back, and the model goes on with no mask. If
it does not finish the spelling by itself, they are taken back, and it chooses again among the plain spellings.

An integer that it writes as 2.5e3 or 2,500 is taken back too, and the next masks lead it through 2500. So is a
marker such as <think> that it writes as one token within a text: the next masks lead it through the characters.

Where it ends a number with something forbidden, such as a line break, the number still ends. A plain mask would often
leave another digit as the likeliest token.
"""

import re
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np

from mlx_engine.errors import GrammarError
from mlx_engine.grammar import helper
from mlx_engine.grammar.matcher import Mask, Matcher
from mlx_engine.text.vocabulary import THINK_TAGS

LONGEST_TRIAL = 64  # tokens, or characters of a number
_LAST_NUMBER = re.compile(rb"[0-9][0-9.]*([eE][+-]?[0-9]*)?\Z")
_NUMBER = re.compile(rb"[1-9][0-9]{0,2}([, ][0-9]{3})+(?![0-9])|(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_UNFINISHED = re.compile(rb"[0-9]+((?=[.eE])(\.[0-9]*)?([eE][+-]?[0-9]{0,3})?|([, ][0-9]{3})*[, ][0-9]{0,3}|[-:/_])")
_IS_MEANT = re.compile(rb"[0-9][eE][+-]?[0-9]|:")  # an exponent, or the end of a key in Gemma 4's notation
_HAS_MORE_DIGITS = re.compile(rb"[0-9]+[-:/_, ][0-9]")  # as in a telephone number
# Of tokens: those that may show a number going on in another spelling, those that go on with it, and those that end it.
_TRIED, _GOING_ON = rb"[. ][0-9]*|[eE][+-]?[0-9]*|[-:/_,]", rb"[0-9.].*|[eE][+-]?[0-9]*"
_ENDING = rb"[,\]}\n<].*"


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

    def is_finished(self, is_last_chance: bool) -> bool:
        """Where the grammar sees a whole integer, a last zero may yet be the start of another, as in 0.5e3 or 50e-1."""
        if is_last_chance:
            return self._usual.is_finished(thorough=True)
        return self._full.is_finished() and not (self._has_numbers and self._number.endswith(b"0"))

    def judge(self, token: int) -> Literal["take", "hold", "undo"]:
        """What to do with a token, and with those that are held."""
        self._has_failed = False
        self._ends_number &= self._led[:1] == [token] and self._table.bytes[token].isdigit()
        self._led = self._led[1:] if self._led[:1] == [token] else []
        if not self._held and self._usual.allows(token):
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
        self._ends_number = self._number[-1:].isdigit() and bool(self._led or not _HAS_MORE_DIGITS.match(written))
        if self._ends_number and not self._led and re.match(_ENDING, self._table.bytes[token]):
            self._led = [token]
        return "undo"

    def masks(self) -> Masks:
        if self._held:
            return Masks()
        if not (self._has_failed or self._led or self._ends_number):
            return self.widened(self._full.mask(), self._number)
        mask = self._usual.mask()
        if self._led and mask[self._led[0]]:
            return Masks(np.arange(len(mask)) == self._led[0])
        ends = self._ends_of_number(mask) if self._ends_number and self._is_in_number(mask) else None
        return Masks(mask if ends is None else ends)

    def widened(self, mask: Mask, before: bytes) -> Masks:
        """Within a text, the model may try a marker. After a number's digit, it may try another spelling."""
        tried, ends = self._markers_within(mask), None
        if self._has_numbers and before[-1:].isdigit() and self._is_in_number(mask):
            tried, ends = [*tried, *self._table.matching(_TRIED)], self._ends_of_number(mask)
        if tried and not mask[tried].all():
            mask = mask.copy()
            mask[tried] = True
        return Masks(mask, ends)

    def count_allowed(self, guesses: list[int]) -> int:
        """How many could come next with no trial. It is for the worker, so it does not wait long."""
        return 0 if self._held or self._led else self._usual.count_allowed(guesses, helper.PATIENCE_SECONDS)

    @property
    def _usual(self) -> Matcher:
        return self._plain or self._full

    def _is_in_number(self, mask: Mask) -> bool:
        """After a digit. A string would allow more than this: its quote, or some other character."""
        others = mask.copy()
        for tokens in (self._table.matching(_GOING_ON), self._table.matching(_ENDING), self._table.eos_ids):
            others[tokens] = False
        return not others.any()

    def _ends_of_number(self, mask: Mask) -> Mask | None:
        """None unless the number can both end here and go on."""
        ends, going_on = mask.copy(), self._table.matching(_GOING_ON)
        ends[going_on] = False
        return ends if ends.any() and mask[going_on].any() else None

    def _markers_within(self, mask: Mask) -> list[int]:
        """Those whose characters could start here. A call within reasoning should end the reasoning first."""
        markers, spellings = self._table.markers, self._table.spellings
        is_reasoning = THINK_TAGS[1] in markers and mask[markers[THINK_TAGS[1]]]
        left_out = markers.get("<tool_call>") if is_reasoning else None
        return [row for row in markers.values() if row != left_out and mask[spellings[row][0]]]

    def _as_text(self, marker: int) -> list[int]:
        """Its characters, if they fit. At the start of a reply, <think> is meant as a marker."""
        tokens, is_tag = self._table.spellings[marker], self._table.bytes[marker].decode() in THINK_TAGS
        return tokens if (self._has_begun or not is_tag) and self._usual.count_allowed(tokens) == len(tokens) else []

    def _as_integer(self, written: bytes, last: int) -> list[int]:
        """The tokens that finish the number in digits alone, and then `last`, with which the model ended it."""
        found = _NUMBER.match(written)
        if not (self._number.isdigit() and found and found.lastindex):
            return []
        value, taken = Decimal(re.sub("[, ]", "", found[0].decode())), self._number.decode()
        ending = [last] * (written[found.end() :] == self._table.bytes[last])
        if value != int(value) or not (ending or found[1]):
            return []
        if not (digits := str(int(value))).startswith(taken):
            raise GrammarError(f"The model wrote an integer as {found[0].decode()}. Ask for it in digits alone.")
        tokens = self._table.encode(digits[len(taken) :]) if digits != taken else []
        return tokens + ending if self._usual.count_allowed(tokens) == len(tokens) else []
