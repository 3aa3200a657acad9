"""Lets a model write a valid answer in its own spelling, without ever pushing it into a rare one.

Between 0 and 1, "8.5" must be allowed, as the start of 8.5e-05. But a model that means 8.5, or 85, would then be
forced to add the exponent. So such tokens are on trial: they are held back, and the model goes on with no mask. If
it does not finish the spelling by itself, they are taken back, and it chooses again among the plain spellings.

An integer that it writes as 2.5e3 or 2,500 is taken back too, and the next masks lead it through 2500. So is a
marker such as <think> that it writes as one token within a text: the next masks lead it through the characters.

A comma or a point that is allowed after digits is held for one token, since only that shows what it is: 1,250 starts
no other key, and "42. So" has no fraction. Such marks are so common that masks and guesses go on past them. Gemma 4's
keys have no quotes, so there the digits after a comma are held too, until they end as a key or as a number.

Where it ends a number with something forbidden, such as a line break, the number still ends. A plain mask would often
leave another digit as the likeliest token.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from mlx_engine.errors import GrammarError
from mlx_engine.grammar import helper, respelling
from mlx_engine.grammar.matcher import Mask, Matcher
from mlx_engine.text.vocabulary import THINK_TAGS

LONGEST_TRIAL = 64  # tokens, or characters of a number
_LAST_NUMBER = re.compile(rb"[0-9][0-9.]*([eE][+-]?[0-9]*)?\Z")
_ITEM = re.compile(rb"[\[,] ?-?[0-9.]+\Z")  # of a list, in which a comma always starts the next one
_START = rb"(\A|[\[\],:>\s])-?"  # of a value, which may follow a marker but never a quote
_BEFORE_NUMBER = re.compile(_START + rb"\Z")
_AFTER_DIGIT = re.compile(_START + rb"[0-9][0-9.eE+-]*(?<=[0-9])\Z")
_MARK = re.compile(rb"(: ?-?[0-9]+,|%b[0-9]+\.)\Z" % _START)
_IS_MEANT = re.compile(rb"\A[^,]*[0-9][eE][+-]?[0-9]|:")  # an exponent, or the end of a key in Gemma 4's notation
_ENDS_WITH_MARK = re.compile(rb"[0-9]+,[0-9][0-9,.eE+-]*(?<=[0-9])(,[^0-9]|\})")  # so it was no key
_HAS_MORE_DIGITS = re.compile(rb"[0-9]+[-:/_ ][0-9]")  # as in a telephone number
# Of tokens: those that may show a number going on in another spelling, those that go on with it, and those that end it.
_TRIED, _GOING_ON = rb"[. ][0-9]*|[eE][+-]?[0-9]*|[-:/_,]", rb"[0-9.].*|[eE][+-]?[0-9]*"
_ENDING, _DIGITS, _GEMMAS_QUOTE = rb"[,\]}\n<].*", rb"[0-9]+", rb'<\|"\|>'

Ruling = Literal["take", "hold", "undo"]


class Masks(NamedTuple):
    allowed: Mask | None = None
    instead: Mask | None = None  # where given, these alone stand in for a token that is not allowed


class Trial:
    def __init__(self, full: Matcher, plain: Matcher | None, has_numbers: bool, has_begun: bool) -> None:
        """The caller advances `full`, by the tokens that are taken. `plain` is the same grammar with no detours."""
        self._full, self._plain, self._table, self._has_numbers = full, plain, full.table, has_numbers
        self._tail = b""  # the end of the text that is taken
        self._held: list[int] = []
        self._held_masks = Masks()
        self._past_mark: Matcher | None = None  # while only a comma or a point is held
        self._led: list[int] = []  # the tokens that come next
        self._has_failed = self._ends_number = False
        self._has_begun = has_begun  # its text, with more than white space

    def is_finished(self, is_last_chance: bool) -> bool:
        """Where the grammar sees a whole integer, a last zero may yet be the start of another, as in 0.5e3 or 50e-1."""
        if is_last_chance:
            return self._usual.is_finished(thorough=True)
        return self._full.is_finished() and not (self._has_numbers and self._tail.endswith(b"0"))

    @property
    def ahead(self) -> Matcher:
        """The place from which guesses go on."""
        return self._past_mark or self._full

    def forced_tokens(self, most: int) -> list[int]:
        return self.ahead.forced_tokens(most)

    def judge(self, token: int, is_at_limit: bool) -> Ruling:
        """What to do with a token, and with those that are held."""
        data, is_led = self._table.bytes[token], self._led[:1] == [token]
        may_hold_mark, self._has_failed = not (self._has_failed or is_led or is_at_limit), False
        self._ends_number &= is_led and bool(re.fullmatch(rb"[0-9.]+", data))
        self._led = self._led[1:] if is_led else []
        if self._past_mark:
            return self._judge_after_mark(token)
        if not self._held and self._usual.allows(token):
            return "hold" if may_hold_mark and self._holds_mark(token) else self._take([token])
        if not self._held and token in self._table.spellings:
            self._led, self._has_failed = self._as_text(token), True
            return "undo"
        return self._judge_spelling(token)

    def masks(self) -> Masks:
        if self._held:
            return self._held_masks
        if not (self._has_failed or self._led or self._ends_number):
            return self._widened(self._full.mask(), self._tail)
        mask = self._usual.mask()
        if self._led and mask[self._led[0]]:
            return Masks(np.arange(len(mask)) == self._led[0])
        ends = self._ends_of_number(mask) if self._ends_number and self._is_in_number(mask) else None
        return Masks(mask if ends is None else ends)

    def masks_after(self, guesses: Iterable[int], masks: Iterable[Mask]) -> Iterator[Masks]:
        """What `masks` would give after each guess, given the grammar's own."""
        tail, after_mark = self._then(self._tail, self._held), self._held_masks if self._past_mark else None
        for guess, mask in zip(guesses, masks, strict=False):
            if after_mark and tail.endswith(b",") and self._table.bytes[guess].isdigit():
                return  # it would be on trial
            after_mark = self._after_mark(guess, mask) if self._is_mark(tail, guess) else None
            tail = self._then(tail, [guess])
            yield after_mark or self._widened(mask, tail)

    def count_allowed(self, guesses: list[int]) -> int:
        """How many could come next with no trial. It is for the worker, so it does not wait long."""
        if self._led or self._has_failed or (self._held and not self._past_mark):
            return 0
        return max(0, self._usual.count_allowed(self._held + guesses, helper.PATIENCE_SECONDS) - len(self._held))

    @property
    def _usual(self) -> Matcher:
        return self._plain or self._full

    @property
    def _number(self) -> bytes:
        """With which the taken text ends."""
        found = _LAST_NUMBER.search(self._tail)
        return found[0] if found else b""

    def _then(self, text: bytes, tokens: list[int]) -> bytes:
        return (text + b"".join(self._table.bytes[token] for token in tokens))[-LONGEST_TRIAL:]

    def _take(self, tokens: list[int]) -> Ruling:
        for token in tokens:
            if self._plain:
                self._plain.accept(token)
            self._has_begun |= bool(self._table.bytes[token].strip())
        self._tail, self._held = self._then(self._tail, tokens), []
        return "take"

    def _holds_mark(self, token: int) -> bool:
        if self._is_mark(self._tail, token):
            past = self._full.fork()
            past.accept(token)
            if masks := self._after_mark(token, past.mask()):
                self._held, self._held_masks, self._past_mark = [token], masks, past
        return self._past_mark is not None

    def _judge_after_mark(self, token: int) -> Ruling:
        (mark,), self._held_masks, self._past_mark = self._held, Masks(), None
        is_comma, is_digit = self._table.bytes[mark] == b",", self._table.bytes[token].isdigit()
        if self._usual.count_allowed([mark, token]) == 2 and not (is_comma and is_digit):
            return self._take([mark, token])
        if is_digit if is_comma else not is_digit:
            return self._judge_spelling(token)
        self._led, self._held, self._has_failed = [mark], [], True
        return "undo"

    def _judge_spelling(self, token: int) -> Ruling:
        self._held.append(token)
        written = self._number + b"".join(self._table.bytes[each] for each in self._held)
        if self._full.count_allowed(self._held) == len(self._held) and not _ENDS_WITH_MARK.match(written):
            if len(self._held) < LONGEST_TRIAL and not _IS_MEANT.search(written):
                return "hold"
            if self._usual.count_allowed(self._held) < len(self._held):
                self._plain = None  # it cannot follow the reply from here
            return self._take(self._held)
        ends_item = b"," in written and _ITEM.search(self._tail)
        if len(written) < LONGEST_TRIAL and respelling.is_unfinished(written) and not ends_item:
            return "hold"
        first, led = self._held[0], self._in_plain_digits(written, token)
        self._led, self._held, self._has_failed = led or [], [], True
        self._ends_number = led is not None or (self._tail[-1:].isdigit() and not _HAS_MORE_DIGITS.match(written))
        if not led and self._table.bytes[first] == b"," and self._usual.allows(first):
            self._led = [first]  # it did start the next item
        elif not led and self._ends_number and re.match(_ENDING, self._table.bytes[token]):
            self._led = [token]
        return "undo"

    def _widened(self, mask: Mask, tail: bytes) -> Masks:
        """Within a text, the model may try a marker. For a number, it may try another spelling."""
        tried, ends = self._markers_within(mask), None
        if self._has_numbers and _AFTER_DIGIT.search(tail) and self._is_in_number(mask):
            tried, ends = [*tried, *self._table.matching(_TRIED)], self._ends_of_number(mask)
        elif self._has_numbers and _BEFORE_NUMBER.search(tail) and mask[self._table.matching(_DIGITS)].any():
            tried += self._table.matching(b"0").tolist()  # as in 0.6e3
        if tried and not mask[tried].all():
            mask = mask.copy()
            mask[tried] = True
        return Masks(mask, ends)

    def _is_mark(self, tail: bytes, token: int) -> bool:
        """A comma after the integer of an object's value, or a point after any integer."""
        data = self._table.bytes[token]
        return self._has_numbers and len(data) == 1 and bool(_MARK.search(tail + data))

    def _after_mark(self, mark: int, mask: Mask) -> Masks | None:
        """The model may try a digit after a comma, and all else after a point. None within a text."""
        digits = np.zeros_like(mask)
        digits[self._table.matching(_DIGITS)] = True
        tried = digits if self._table.bytes[mark] == b"," else ~digits
        is_at_bare_key = mask[self._table.matching(_GEMMAS_QUOTE)].any() and not mask[mark]
        return Masks(mask | tried, mask) if is_at_bare_key or not (mask & tried).any() else None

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

    def _in_plain_digits(self, written: bytes, last: int) -> list[int] | None:
        """The tokens that finish the number as the grammar allows, and then `last` if that is what ended it."""
        found, taken = respelling.respell(written, self._table.bytes[last]), self._number.decode()
        for plain in found.plain if taken.isdigit() or not taken else ():
            if not plain.startswith(taken):
                raise GrammarError(f"The model wrote a number as {found.written}. Ask for it with no exponent.")
            tokens = self._table.encode(plain[len(taken) :]) if plain != taken else []
            if self._usual.count_allowed(tokens) == len(tokens):
                return tokens + [last] * (written[len(found.written) :] == self._table.bytes[last])
        return None
