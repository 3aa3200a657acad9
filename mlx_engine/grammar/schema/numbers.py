"""The spellings of the numbers within bounds, as regular expressions. llguidance's own leave out valid ones."""

import math
import re
import sys
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any, Self

from mlx_engine.grammar.schema.strings import json_rule

_MOST_LISTED = 2000
_LARGEST_HELD_STEP = 10_000  # llguidance makes a state for each remainder. A larger multipleOf is left to the checker.
_MOST_RESPELT = 256
_LARGEST = sys.float_info.max
_LARGEST_EXACT = 2**53 - 1  # llguidance holds its bounds as floats
_BOUND_DIGITS = 40
_EXPONENT = r"[eE][+-]?0?[0-9]{1,2}"


def as_fraction(number: float) -> Fraction:
    """The number as it is written, so that 0.3 is a multiple of 0.1."""
    return Fraction(repr(number))


@dataclass(frozen=True)
class Number:
    """Both pairs of bounds are inclusive. Rounding keeps order, so a text within `floats` parses to within them."""

    integers: tuple[int, int]
    floats: tuple[float, float] | None  # None for the type "integer"
    step: Fraction | None

    @classmethod
    def within(cls, schemas: list[dict[str, Any]], is_integer: bool) -> Self:
        least, lowest = _lower_bounds(schemas, "minimum", "exclusiveMinimum", 1)
        most, highest = _lower_bounds(schemas, "maximum", "exclusiveMaximum", -1)
        step = None
        if steps := [as_fraction(schema["multipleOf"]) for schema in schemas if "multipleOf" in schema]:
            divisor = 1 if is_integer else math.gcd(*(each.denominator for each in steps))
            step = Fraction(math.lcm(*(each.numerator for each in steps)), divisor)
        return cls((least, -most), None if is_integer else (lowest, -highest), step)

    @property
    def is_possible(self) -> bool:
        low, high = self.floats or self.integers
        if self.step:
            return self._multiples.start < self._multiples.stop
        return low <= high or self.integers[0] <= self.integers[1]

    @property
    def is_free(self) -> bool:
        return self.floats == (-_LARGEST, _LARGEST) and not self.step

    def plain(self) -> str:
        """A Lark terminal for the spellings with no exponent or, where it starts with %json, a rule."""
        step, fraction = self.step, r"(\.0+)?" if self.floats else ""
        if step and self._multiples.stop - self._multiples.start <= _MOST_LISTED:
            listed = [_spelt(count * step, fraction) for count in self._multiples]
            return _terminal(listed + [r"-0\.0+"] * (0 in self._multiples and bool(fraction)))
        if step and step.denominator == 1 and 1 < step <= _LARGEST_HELD_STEP:
            bounds = zip(("minimum", "maximum"), self.integers, strict=True)
            exact = {name: bound for name, bound in bounds if abs(bound) <= _LARGEST_EXACT}
            return json_rule({"type": "integer", "multipleOf": step.numerator, **exact})
        spellings = _signed(*self.integers, "-?0" if self.integers[0] < 0 else "0", _whole)
        if self.floats:
            spellings += _signed(*self.floats, r"-?0\.0+", _with_point)
        if step and self.floats:
            return rf"{_terminal(spellings)} & /-?[0-9]+(\.{_fractions(step.denominator)})?/"
        return _terminal(spellings)

    def scientific(self) -> str | None:
        """A Lark terminal for the spellings with an exponent."""
        if self.floats is None:
            return None
        spellings = _signed(*self.floats, None, _scientific)
        if self.is_free:
            spellings.append(rf"-?(0|[1-9][0-9]{{0,99}})(\.[0-9]+)?{_EXPONENT}")
        return _terminal(spellings) if spellings else None

    @cached_property
    def _multiples(self) -> range:
        assert self.step
        low, high = map(as_fraction, self.floats or self.integers)
        return range(math.ceil(low / self.step), math.floor(high / self.step) + 1)


def other_spellings(listed: list[Any]) -> tuple[str, str] | None:
    """Of an enum that has fractions, as plain and as scientific terminals: 5e-05 is 0.00005, and 0.001 is 1e-3."""
    values = [value for value in listed if type(value) is float or (type(value) is int and abs(value) < _LARGEST_EXACT)]
    if len(values) > _MOST_RESPELT or all(value == int(value) for value in values):
        return None
    plain = [re.escape(f"{Decimal(repr(value)):f}") for value in values]
    return _terminal(plain), _terminal([each for v in map(float, values) for each in _signed(v, v, None, _scientific)])


def _lower_bounds(schemas: list[dict[str, Any]], inclusive: str, exclusive: str, sign: int) -> tuple[int, float]:
    """The least integer and the least float that the schemas allow. With `sign` -1, of the negated bounds."""
    integer, real = -(10**308), -_LARGEST
    for key, bound in ((key, sign * each[key]) for each in schemas for key in (inclusive, exclusive) if key in each):
        integer = max(integer, math.floor(bound) + 1 if key == exclusive else math.ceil(bound))
        nearest = float(max(-_LARGEST, min(bound, _LARGEST)))
        is_outside = nearest < bound or (nearest == bound and key == exclusive)
        real = max(real, min(math.nextafter(nearest, math.inf), _LARGEST) if is_outside else nearest)
    return integer, real


def _terminal(spellings: list[str]) -> str:
    return f"/{'|'.join(spellings)}/"


def _spelt(value: Fraction, after_integer: str) -> str:
    if value.denominator == 1:
        return str(value) + after_integer
    return re.escape(f"{Decimal(value.numerator) / value.denominator:f}") + "0*"


def _fractions(denominator: int) -> str:
    """The digits after the point in multiples of 1 / `denominator`."""
    places = next(count for count in range(400) if 10**count % denominator == 0)
    if denominator > _MOST_LISTED or denominator == 10**places:
        return f"[0-9]{{0,{places}}}0*"
    parts = (f"{count * 10**places // denominator:0{places}}".rstrip("0") for count in range(denominator))
    return f"({'|'.join(parts)})0*"


def _signed(low: float, high: float, zero: str | None, spell: Any) -> list[str]:
    """Divides a range by sign, and then by the power of ten of the first digit. `spell` writes each part."""
    smallest = 1 if isinstance(low, int) else math.ulp(0)
    spellings = [zero] if zero and low <= 0 <= high else []
    for sign, least, most in (("", max(low, smallest), high), ("-", max(-high, smallest), -low)):
        if least <= most:
            (first, low_digits), (last, high_digits) = _digits(least), _digits(most)
            parts: list[tuple[int, int, str, str | None]]
            if first == last:
                parts = [(first, last, low_digits, high_digits)]
            else:
                parts = [(first, first, low_digits, None), (first + 1, last - 1, "1", None)]
                parts.append((last, last, "1", high_digits))
            spellings += (sign + spelling for part in parts if part[0] <= part[1] for spelling in spell(*part))
    return spellings


def _digits(number: float) -> tuple[int, str]:
    """The power of ten of its first digit, and its digits."""
    value = Decimal(repr(number))
    return value.adjusted(), "".join(map(str, value.as_tuple().digits[:_BOUND_DIGITS])).rstrip("0")


# These three spell the numbers whose first digit has a power from `first` to `last`, and whose digits lie between
# `low` and `high`. Where the powers differ, the digits are free.


def _whole(first: int, last: int, low: str, high: str | None) -> list[str]:
    return [_between(low, high, first + 1, "never") if first == last else f"[1-9][0-9]{{{first},{last}}}"]


def _with_point(first: int, last: int, low: str, high: str | None) -> list[str]:
    if first == last:
        return [_between(low, high, first + 1, "always") if first >= 0 else _zeros(first, last) + _between(low, high)]
    above = [rf"[1-9][0-9]{{{max(first, 0)},{last}}}\.[0-9]+"] if last >= 0 else []
    return above + [_zeros(first, min(last, -1)) + "[1-9][0-9]*"] * (first < 0)


def _scientific(first: int, last: int, low: str, high: str | None) -> list[str]:
    """With one digit before the point, as json.dumps writes it, or as in 0.5e3, 12.5e3 and 125e3."""
    mantissas = {-1: r"0\." + _between(low, high), **{shift: _between(low, high, shift + 1) for shift in range(3)}}
    return [f"{digits}[eE]({_powers(first - shift, last - shift)})" for shift, digits in mantissas.items()]


def _powers(first: int, last: int) -> str:
    """Written as 5, +5 or +05, and as -5 or -05."""
    return "|".join(f"-0?{p[1:]}" if p[0] == "-" else rf"\+?0?{p}" for p in _signed(first, last, "0", _whole))


def _zeros(first: int, last: int) -> str:
    return rf"0\.0{{{-last - 1},{-first - 1}}}"


def _between(low: str, high: str | None, whole: int = -1, point: str = "optional") -> str:
    """Digits that compare, from the left, as at least `low` and at most `high`. None is no limit.

    `whole` of them come before the decimal point; below 0, the point has been passed.
    """
    if whole == 0:
        if point == "never":
            return ""
        after = r"\." + _next_digit(low, high, -1, point)
        return after if low or point == "always" else f"({after})?"
    if not low and not high:
        digit = "[0-9]" if high is None else "0"
        return f"{digit}*" if whole < 0 else f"{digit}{{{whole}}}" + _between(low, high, 0, point)
    digits = _next_digit(low, high, whole, point)
    return digits if low or whole > 0 else f"{digits}?"


def _next_digit(low: str, high: str | None, whole: int, point: str) -> str:
    first, last = int(low[:1] or 0), 9 if high is None else int(high[:1] or 0)
    options = []
    if high is not None:
        options.append(f"{last}{_between(low[1:] if first == last else '', high[1:], whole - 1, point)}")
        last -= 1
    if low[1:] and first <= last:
        options.append(f"{first}{_between(low[1:], None, whole - 1, point)}")
        first += 1
    if first <= last:
        options.append(f"[{first}-{last}]{_between('', None, whole - 1, point)}")
    return f"({'|'.join(options)})"
