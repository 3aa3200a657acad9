import json
import math
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_engine import Grammar

UNIT = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
CENTS = {"type": "number", "multipleOf": 0.01, "exclusiveMaximum": 100}
FLOATS = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-2000, 2000).map(lambda n: n / 100)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            UNIT,
            ["0.9", "0.90", "3e-05", "0.5e-3", "12.5e-2", "5e-324"],
            ["12.5e-1", "0", "0.0", "1.0", "1e-999", "0.99999999999999999999"],
        ),
        (CENTS, ["99.99", "99.9", "-0.07", "5", "2.5e1"], ["100", "0.001", "1e-3"]),
        ({"type": "number", "exclusiveMaximum": 0.5}, ["0.4"], ["0.49999999999999999999", "-1e999"]),
        ({"type": "number"}, ["1e+300", "1.0", "-0.0"], ["1e999"]),
        ({"type": "number", "multipleOf": 0.25, "minimum": -2, "maximum": 2}, ["-0.5", "2.0"], ["0.3", "2.25"]),
    ],
    ids=range(5),
)
def test_a_number_is_judged_as_it_will_be_parsed(schema, good, bad):
    grammar = Grammar.json_schema(schema)
    assert [text for text in good + bad if grammar.matches(text)] == good


@given(ends=st.tuples(FLOATS, FLOATS).map(sorted), others=st.lists(FLOATS, max_size=5))
def test_a_float_is_allowed_exactly_where_it_is_within_its_bounds(ends, others):
    low, high = ends
    grammar = Grammar.json_schema({"type": "number", "minimum": low, "maximum": high})
    near = [math.nextafter(end, way) for end in ends for way in (-1e308, 1e308)]
    for value in (*ends, *near, low / 2 + high / 2, *others):
        # The mask alone, since the check of the whole would hide a mask that allows too much.
        matcher, data = grammar._for_text.fork(), list(json.dumps(value).encode())
        assert (matcher.accept_prefix(data) == len(data) and matcher.is_satisfied) == (low <= value <= high), value
        # A model's mask is the same, but for exponents.
        matcher, data = grammar._by_bytes.fork(), list(f"{Decimal(repr(value)):f}".encode())
        if abs(value) < 2**53:
            assert (matcher.accept_prefix(data) == len(data) and matcher.is_satisfied) == (low <= value <= high), value


@pytest.mark.parametrize("step", [9973, 123456789, 2**31 - 1, 10**300, 0.123456789, 1234.5678, 5e-324])
def test_any_multiple_of_compiles_and_is_held_or_checked(step):
    grammar = Grammar.json_schema({"type": "number", "multipleOf": step})
    assert grammar.matches(json.dumps(2 * step))
    assert step < 1e-300 or not grammar.matches("7")
