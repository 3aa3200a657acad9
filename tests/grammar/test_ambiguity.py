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
        'root ::= part*\npart ::= [a-z ]{1,500} | "(" root ")"',
        'root ::= item rest\nrest ::= root | ""' + ITEM,
        'root ::= item (" "? root)*' + ITEM,
        'root ::= ([a-z ] | "(" root ")") root root | ""',
    ],
)
def test_loops_within_loops_cost_no_more_as_the_text_grows(monkeypatch, source):
    monkeypatch.setattr(matcher, "_limits", lambda _: LLParserLimits(max_items_in_row=500))
    grammar = Grammar.gbnf(source)
    grammar.check_length(10_000)
    assert grammar.matches(f"{WORDS}({WORDS})")
    assert not grammar.matches(f"{WORDS}({WORDS}")


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ("root ::= . root root | .", "root"),
        ("root ::= [一-龥] root root | [一-龥]", "root"),
        ('root ::= .* "</think>" ("no" | "{" tree "}")\ntree ::= [a-z] tree tree | [a-z]', "tree"),
        ("root ::= <think> tree </think>\ntree ::= [0-9] tree tree | [0-9]", "tree"),
    ],
)
def test_a_rule_that_gets_slower_without_end_is_named(source, rule):
    with pytest.raises(GrammarError, match=f"Words match the rule {rule} in so many ways"):
        Grammar.gbnf(source).check_length(65)


def test_a_grammar_that_is_fast_as_written_is_not_refused_for_its_rewriting():
    grammar = Grammar.gbnf(
        'root ::= "," y* | [a-z]+ y | ""\nx ::= "(" root ")" [a-z ]+\ny ::= [a-z] x? root | [a-z]* " " | ""'
    )
    assert (grammar.source.slow_rule, grammar.matches(",a cat ")) == (None, True)


def test_it_is_refused_at_once_unless_the_reply_is_short(engine):
    grammar = Grammar.gbnf('root ::= "a" root root | "a"')
    with pytest.raises(GrammarError, match="max_tokens of 64 or less"):
        engine.chat("Hi", grammar=grammar)
    assert set(engine.chat("Hi", grammar=grammar, max_tokens=64).text) == {"a"}


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('root ::= term ([-+*/] root)*\nterm ::= [a-z] | "(" root ")"', "a+b*(c-d)/e"),
        ('root ::= term ([-+^]? root)*\nterm ::= [a-z0-9] | "(" root ")"', "2x^2+3xy-4(y+1)"),
        ('root ::= "<b>" (.+ | root)* "</b>"', "<b>a<b>b</b></b>"),
        ('root ::= . root . | ""', "abba"),
        ('root ::= " " root root | "x" | ""', "  x"),
    ],
)
def test_ambiguity_that_words_do_not_meet_is_no_reason_to_refuse(source, text):
    grammar = Grammar.gbnf(source)
    assert (grammar.source.slow_rule, grammar.matches(text)) == (None, True)


@pytest.mark.parametrize("cheap", [0, 10, 60])
def test_nor_is_a_pace_that_is_slow_but_even(monkeypatch, cheap):
    clock = itertools.accumulate(itertools.chain([1e-5] * cheap, itertools.repeat(0.01)))
    monkeypatch.setattr(ambiguity, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    assert Grammar.gbnf('root ::= ([a-z] | "(" root ")")*').source.slow_rule is None
