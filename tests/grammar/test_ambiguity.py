import json
import random
import string

import numpy as np
import pytest

from mlx_engine import Grammar, GrammarError
from mlx_engine.grammar.gbnf import memo
from mlx_engine.grammar.lark import Lark
from mlx_engine.grammar.tokens import TokenTable

WORDS = "the cat sat on the mat if nothing else was different " * 20
ITEM = '\nitem ::= [a-z ]+ | "(" root ")"'
STATEMENTS = """root ::= stmt+
stmt ::= (name "=")? expr ";"? | "if" expr stmt ("else" stmt)?
expr ::= term (op? term)*
term ::= name | "(" expr ")" | name "(" expr ")"
name ::= [a-zA-Z ,.]+
op ::= [-+*/]"""
TANGLE = 'x ::= [a-z ] x* " " | [a-m]+ y? x\ny ::= x [a-z ]* x'


@pytest.fixture(scope="module")
def table():
    words = [*string.printable, *sorted({f" {word}" for word in WORDS.split()}), "((", "))", ");"]
    return TokenTable([word.encode() for word in [*words, "<eos>"]], [], [len(words)], lambda _: [], {}.get)


def follow(grammar, table, text):
    """The steps that each character takes, with its mask."""
    start = grammar.compile(table)
    start.check_length(10_000)
    matcher, steps = start.fork(), [start._machine.steps]
    for token in (table.bytes.index(char.encode()) for char in text):
        assert matcher.mask()[token]
        matcher.accept(token)
        steps.append(start._machine.steps)
    assert matcher.is_satisfied
    return np.diff(steps)


@pytest.mark.parametrize(
    "source",
    [
        STATEMENTS,
        "root ::= item*" + ITEM,
        "root ::= item{2,}" + ITEM,
        "root ::= item{1,12}" + ITEM,
        'root ::= (" "* item " "*)*' + ITEM,
        'root ::= item (" "? root)*' + ITEM,
        'root ::= (text* group*)*\ntext ::= [^()]+\ngroup ::= "(" root ")"',
        'root ::= part*\npart ::= [a-z ]{1,500} | "(" root ")"',
        'root ::= ((item{1,20}){1,20} "."?){1,20}\nitem ::= [^()]{1,20} | "(" root ")"',
        'root ::= (([a-z]{1,12} " "?){1,30} "."?){1,30}',
        "root ::= " + "[a-z ]? " * 1100 + '("(" root ")")?',
        'root ::= . root root | ""',
        "root ::= . root root | .",
        'root ::= . root . | ""',
    ],
    ids=range(14),
)
def test_an_ambiguous_grammar_costs_little_however_long_the_text(table, source):
    grammar, text = Grammar.gbnf(source), WORDS + "x" * source.endswith("| .")
    assert follow(grammar, table, text)[-300:].mean() < 400
    assert grammar.matches(text)


def test_a_list_of_names_costs_no_more_for_a_character_than_a_few_do(table):
    rng = random.Random(0)
    names = ["".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(5000)]
    grammar = Grammar.gbnf(f'root ::= "(" root ")" | {" | ".join(f"{json.dumps(name)} [.!]" for name in names)}')
    assert follow(grammar, table, f"(({names[7]}!))").max() < 3000
    assert not grammar.matches(f"{names[7][:4]}{names[8][4:]}!")


def test_a_list_of_words_that_are_all_tokens_is_not_taken_for_ambiguity():
    rng = random.Random(0)
    words = sorted({"".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(3000)})
    table = TokenTable([word.encode() for word in words], [], [], lambda _: [], {}.get)
    matcher = Grammar.gbnf(f'root ::= ({" | ".join(map(json.dumps, words))})+ ("(" root ")")?').compile(table)
    matcher.check_length(10_000)
    assert matcher.mask().all()


@pytest.mark.parametrize(
    ("body", "is_lexed"),
    [
        (".* word .*", True),
        ('word (" " word){60,2000}', True),
        ('"a"? "b"? ' * 100, True),
        ('"a"? "b"? ' * 300, False),
        ("(.{1,50} [ e]){1,200}", False),
        (".{1,50} [ e] " * 50, False),
    ],
    ids=range(6),
)
def test_llguidance_gets_lists_of_any_length_but_not_many_turns_at_once(body, is_lexed):
    words = " | ".join(f'"w{number}"' for number in range(3000))
    assert isinstance(Grammar.gbnf(f"root ::= {body}\nword ::= {words}").source, Lark) == is_lexed


def test_a_long_count_reuses_one_mask_until_it_nears_its_end(table):
    grammar = Grammar.gbnf('root ::= [a-z ]{0,600} "!" root?')
    matcher, token = grammar.compile(table).fork(), table.bytes.index(b" different")
    computed, allowed = matcher._packed_mask.cache_info().misses, []
    for _ in range(600):
        allowed.append(matcher.mask()[token])
        matcher.accept(table.bytes.index(b"a"))
    assert allowed == [True] * 591 + [False] * 9
    assert matcher._packed_mask.cache_info().misses - computed < 12


@pytest.mark.parametrize("root", ["x", '.* "</think>" ("no" | "{" x "}")'])
def test_one_that_would_become_too_slow_is_refused_at_once_unless_the_reply_is_short(engine, root):
    grammar = Grammar.gbnf(f"root ::= {root}\n{TANGLE}")
    with pytest.raises(GrammarError, match=r"too slow for a max_tokens over \d+"):
        engine.chat("Hi", grammar=grammar)
    assert engine.chat("Hi", grammar=grammar, max_tokens=8).token_ids


def test_one_that_is_too_slow_from_the_start_is_always_refused(engine):
    with pytest.raises(GrammarError, match=r"too slow\. Make"):
        engine.chat("Hi", grammar=Grammar.gbnf("root ::= " + '"a"? "b"? ' * 1000), max_tokens=1)


def test_a_text_that_passes_the_limit_on_steps_fails_alone(monkeypatch):
    monkeypatch.setattr(memo, "MOST_STEPS", 20_000)
    grammar = Grammar.gbnf(f"root ::= x\n{TANGLE}")
    with pytest.raises(GrammarError, match=r"limit of 2\d,\d+ steps"):
        grammar.matches(WORDS)
    assert grammar.matches("a ")


def test_forgetting_bounds_the_memory_and_changes_no_answer(monkeypatch):
    monkeypatch.setattr(memo, "_STEPS_REMEMBERED", 500)
    grammar = Grammar.gbnf('root ::= [ab] root [ab] | "(" root ")" | ""')
    texts = ["ab" * 50, "ab" * 50 + "a", "(" * 20_000 + "ab" + ")" * 20_000, "(" * 20_000 + "ab" + ")" * 19_999]
    assert [grammar.matches(text) for text in texts] == [True, False, True, False]
    assert len(grammar._by_bytes._machine._results) < 1000


@pytest.mark.parametrize(("seconds", "forgets"), [(0, True), (1000, False)])
def test_an_idle_grammar_gives_up_its_memory_when_another_grows(monkeypatch, seconds, forgets):
    monkeypatch.setattr(memo, "_IDLE_SECONDS", seconds)
    idle, busy = (Grammar.gbnf('root ::= . root . | ""') for _ in range(2))
    assert all(grammar.matches(WORDS) for grammar in (idle, busy))
    assert (not idle._by_bytes._machine._results) == forgets
    assert idle.matches("ab")
