import json

import pytest

from mlx_engine import Grammar, GrammarError
from mlx_engine.grammar import expansion
from mlx_engine.grammar.schema.strings import read_pattern


@pytest.mark.parametrize(
    ("pattern", "held"),
    [
        ("^([a-z]{1,30} ?){2,500}$", "^([a-z]{1,} ?){2,500}$"),
        ("^((.{1,20}){1,20}!?){0,20}$", "^((.{1,}){1,}!?){0,20}$"),
        ("^(.{1,80} ){1,20}$", "^(.{1,} ){1,20}$"),
        ("^(.{1,80} ?){1,20}$", None),
        ("^([a-z]{1,30} ?){1,50}$", None),
        ("^([a-z]+ ?){1,5000}$", None),
        ("^(.{1,500}[.!?] ?){1,5}$", None),
        ("^([a-z]{1,30} ){1,500}$", None),
        ("^([a-z]{4}){1,1000}$", None),
    ],
)
def test_a_mask_lets_go_of_an_inner_limit_only_where_the_count_is_large_and_ambiguous(pattern, held):
    assert read_pattern(pattern).held == (held or pattern)


def test_that_limit_is_checked_at_the_end():
    grammar = Grammar.json_schema({"type": "string", "pattern": r"^([\x{61}-z]{1,50} ?){2,50}$"})
    texts = ["a", "some words", "word " * 50, "word " * 51, "word " * 49 + "a" * 51]
    assert [grammar.matches(json.dumps(text)) for text in texts] == [False, True, True, False, False]


def test_a_valid_text_passes_even_where_llguidance_gives_up():
    grammar = Grammar.json_schema({"type": "string", "pattern": "^((.{1,20}){1,20}!?){1,20}$"})
    assert [grammar.matches(json.dumps("word " * count)) for count in (300, 600, 1)] == [True] * 3


def test_a_text_that_is_too_much_work_does_not_spoil_the_next():
    grammar = Grammar.regex("((.{1,20}){1,20}!?){1,20}")
    with pytest.raises(GrammarError, match="too many lexer states"):
        grammar.matches("word " * 300)
    assert grammar.matches("word")


@pytest.mark.parametrize("part", ["a?", "a*", "(a|)", "a{0,2}"])
def test_a_regex_with_too_many_optional_parts_is_refused_before_it_is_compiled(part):
    for make in (Grammar.regex, lambda pattern: Grammar.json_schema({"pattern": pattern})):
        with pytest.raises(GrammarError, match="limit of 5,000 optional parts"):
            make(part * 5001)


@pytest.mark.parametrize("pattern", [r"(?:a)\?[*?]" * 5001, "|".join(f"w{n}s?" for n in range(6000))], ids=range(2))
def test_only_optional_parts_in_a_row_count(pattern):
    assert expansion.regex_excess(pattern) is None


@pytest.mark.parametrize("name", ["T", "_T-", "T_a"])
@pytest.mark.parametrize(
    ("levels", "between", "last", "reason"),
    [
        (30, " ", '"ab"', "500,000"),
        (30, "\n  | ", '"ab"', "500,000"),
        (12, " ", '"a"? ["b"]', "5,000"),
        (12, " ", '/a?"b?/', "5,000"),
        (12, " ", '"T0?" /[?]/ // T0', None),
    ],
)
def test_larks_terminals_are_measured_as_if_written_out(name, levels, between, last, reason):
    lines = [f"{name}{n}: {name}{n + 1}{between}{name}{n + 1}" for n in range(levels)]
    lines = [f"start: {name}0", *lines, f"{name}{levels}.1: {last}", f"%ignore {name}0"]
    excess = expansion.lark_excess("\n".join(lines))
    assert f"limit of {reason}" in excess if reason else excess is None
