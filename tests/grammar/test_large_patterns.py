import json

import pytest

from mlx_engine import Grammar, GrammarError
from mlx_engine.grammar import expansion
from mlx_engine.grammar.schema.strings import read_pattern


@pytest.mark.parametrize(
    ("pattern", "held"),
    [
        ("^([a-z]{1,30} ?){2,500}$", "^([a-z]{1,30} ?){1,}$"),
        ("^((.{1,20}){1,20}!?){0,20}$", "^((.{1,20}){1,20}!?){0,}$"),
        ("^([a-z]{1,20} ?){1,50}$", None),
        ("^(.{1,500}[.!?] ?){1,5}$", None),
        ("^([a-z]{1,30} ){1,500}$", None),
        ("^([a-z]{4}){1,1000}$", None),
    ],
)
def test_a_mask_lets_go_of_a_patterns_count_only_where_it_is_large_and_ambiguous(pattern, held):
    assert read_pattern(pattern).held == (held or pattern)


def test_that_count_is_checked_at_the_end():
    grammar = Grammar.json_schema({"type": "string", "pattern": "^([a-z]{1,30} ?){2,50}$"})
    assert [grammar.matches(json.dumps("a " * count)) for count in (1, 2, 50, 51)] == [False, True, True, False]


@pytest.mark.parametrize("part", ["a?", "a*", "(a|)", "a{0,2}"])
def test_a_regex_with_too_many_optional_parts_is_refused_before_it_is_compiled(part):
    for make in (Grammar.regex, lambda pattern: Grammar.json_schema({"pattern": pattern})):
        with pytest.raises(GrammarError, match="limit of 5,000 optional parts"):
            make(part * 5001)
    assert Grammar.regex(r"(?:a)\?" * 5001).matches("a?" * 5001)


@pytest.mark.parametrize(
    ("levels", "last", "reason"), [(30, '"ab"', "500,000"), (12, '"a"? "b"?', "5,000"), (8, '"T0"? /T0/', None)]
)
def test_larks_terminals_are_measured_as_if_written_out(levels, last, reason):
    lines = ["start: T0", *(f"T{n}: T{n + 1}\n  | T{n + 1}" for n in range(levels)), f"T{levels}: {last}"]
    excess = expansion.lark_excess("\n".join(lines))
    assert f"limit of {reason}" in excess if reason else excess is None
