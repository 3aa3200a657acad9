import itertools
from types import SimpleNamespace

import pytest
from llguidance import LLParserLimits

from mlx_engine import Grammar, GrammarError
from mlx_engine.grammar import matcher
from mlx_engine.grammar.gbnf import ambiguity

WORDS = "the cat sat on the mat " * 100
ITEM = '\nitem ::= [a-z ]+ | "(" root ")"'


@pytest.mark.parametrize(
    "source",
    [
        "root ::= item*" + ITEM,
        "root ::= item+" + ITEM,
        "root ::= item{2,}" + ITEM,
        "root ::= item{1,12}" + ITEM,
        "root ::= (item item?)*" + ITEM,
        'root ::= (" "* item " "*)*' + ITEM,
        'root ::= (text* group*)*\ntext ::= [^()]+\ngroup ::= "(" root ")"',
        'root ::= part*\npart ::= [a-z ]+ part? | "(" root ")"',
        'root ::= [a-z ]+ [a-z ]* [a-z ]* ("(" root ")")?',
        'root ::= (([a-z ]+ ","?)+ | [a-z ]+ "(" root ")")*',
    ],
)
def test_loops_within_loops_cost_no_more_as_the_text_grows(monkeypatch, source):
    monkeypatch.setattr(matcher, "_limits", lambda _: LLParserLimits(max_items_in_row=500))
    grammar = Grammar.gbnf(source)
    assert grammar.matches(f"{WORDS}({WORDS})")
    assert not grammar.matches(f"{WORDS}({WORDS}")


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ('root ::= . root root | ""', "root"),
        ('root ::= [一-龥] root root | ""', "root"),
        ('root ::= .* "</think>" ("no" | "{" tree "}")\ntree ::= [a-z] tree tree | ""', "tree"),
        ('root ::= <think> tree </think>\ntree ::= [0-9] tree tree | ""', "tree"),
    ],
)
def test_a_rule_that_gets_slower_without_end_is_refused_by_name(source, rule):
    with pytest.raises(GrammarError, match=f"The rule {rule} can match plain words in so many ways"):
        Grammar.gbnf(source)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= term ([-+*/] root)*\nterm ::= [a-z] | "(" root ")"', "a+b*(c-d)/e"),
        ('root ::= "<b>" (.+ | root)* "</b>"', "<b>a<b>b</b></b>"),
        ('root ::= . root . | ""', "abba"),
        ('root ::= " " root root | "x" | ""', "  x"),
    ],
)
def test_ambiguity_that_words_do_not_meet_is_no_reason_to_refuse(source, text):
    assert Grammar.gbnf(source).matches(text)


@pytest.mark.parametrize("cheap", [0, 10, 100])
def test_nor_is_a_pace_that_is_slow_but_even(monkeypatch, cheap):
    clock = itertools.accumulate(itertools.chain([1e-5] * cheap, itertools.repeat(0.01)))
    monkeypatch.setattr(ambiguity, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    assert Grammar.gbnf('root ::= ([a-z] | "(" root ")")*').matches("a(b)")
