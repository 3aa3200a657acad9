import contextlib
import itertools
import json
import random
import re
import threading
from types import SimpleNamespace

import jsonschema
import pytest
from llguidance import LLParserLimits
from pydantic import BaseModel, Field

import mlx_engine
from mlx_engine import Grammar, GrammarError, InvalidRequestError
from mlx_engine.grammar import grammar as grammar_module
from mlx_engine.grammar import helper, lark_matcher
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.grammar.tokens import TokenTable
from tests import tiny

PROMPT = tiny.random_ids(5)
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": -3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", None, 1.5]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


class Point(BaseModel):
    x: int = Field(ge=0, le=9)
    is_set: bool


def test_a_finished_grammar_stops_thousands_of_replies_in_a_batch(checkpoint):
    grammar = Grammar.gbnf('root ::= " "? ("true" | "false" | "yes" | "no")')
    with mlx_engine.load(checkpoint(), max_running=64, prefix_cache=False) as engine:
        responses = [engine.complete([4 + n % 300], grammar=grammar, temperature=n % 3, seed=n) for n in range(2000)]
        assert {response.finish_reason for response in responses} == {"stop"}
    words = ("true", "false", "yes", "no")
    assert {response.text for response in responses} == {space + word for space in ("", " ") for word in words}


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 2}, {"top_k": 1}, {"top_p": 0.01}], ids=str)
def test_whatever_a_random_model_says_meets_its_constraint(engine, sampling):
    judges = [
        (Grammar.regex(r"^\d{3}/[é🙂]{1,2}$"), lambda text: re.fullmatch("[0-9]{3}/[é🙂]{1,2}", text)),
        (Grammar.choice(["a", "ab", 'q"\\\n', ""]), lambda text: text in ("a", "ab", 'q"\\\n', "")),
        (Grammar.gbnf('root ::= "<" .{2,5} ">"'), lambda text: re.fullmatch("<.{2,5}>", text, re.DOTALL)),
        (Grammar.json_schema(SCHEMA), lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
    ]
    runs = [
        (grammar, judge, engine.complete(tiny.random_ids(4, seed), grammar=grammar, seed=seed, **sampling))
        for grammar, judge in judges
        for seed in range(6)
    ]
    for grammar, judge, response in runs:
        assert response.finish_reason == "stop"
        assert judge(response.text)
        assert grammar.matches(response.text)


def test_parsed_gives_the_pydantic_object_or_the_json_value(engine):
    assert isinstance(engine.chat("Hi", schema=Point).parsed, Point)
    assert engine.complete(PROMPT, schema={"const": [1, {"a": None}]}).parsed == [1, {"a": None}]


def test_parsed_raises_if_the_reply_was_cut_short_or_had_no_schema(engine):
    cut = engine.complete(PROMPT, schema={"type": "integer", "minimum": 100}, max_tokens=2, logit_bias=tiny.NO_EOS)
    with pytest.raises(GrammarError, match="cut short"):
        _ = cut.parsed
    for options in ({}, {"grammar": Grammar.choice(["1"])}):
        with pytest.raises(GrammarError, match="under a schema"):
            _ = engine.complete(PROMPT, max_tokens=1, **options).parsed


def test_no_eos_comes_before_the_grammar_is_met(engine):
    response = engine.complete(PROMPT, grammar=Grammar.gbnf(r"root ::= [0-9] [0-9]+"), logit_bias={1: 100, 3: 100})
    assert (len(response.text), response.finish_reason) == (2, "stop")


@pytest.mark.parametrize("source", ['root ::= "12"', 'root ::= "1" x\nx ::= "2" | "(" x ")"'])
def test_a_reply_that_finishes_on_its_last_allowed_token_is_not_cut_short(engine, source):
    (two,) = engine.tokenizer.encode("2")
    response = engine.complete(PROMPT, grammar=Grammar.gbnf(source), max_tokens=2, logit_bias={two: 50})
    assert (response.text, response.finish_reason) == ("12", "stop")


def test_a_stop_string_never_passes_off_a_cut_reply_as_whole(engine):
    with pytest.raises(GrammarError, match="stop string cut"):
        _ = engine.complete(PROMPT, schema=Point, stop=",").text
    assert engine.complete(PROMPT, grammar=Grammar.regex("1(;2)?"), stop=";", logit_bias=tiny.NO_EOS).text == "1"


def test_a_grammar_of_token_ids_goes_with_a_stop_string(engine):
    one, two = engine.tokenizer.encode("1"), engine.tokenizer.encode("2")
    grammar = Grammar.gbnf(f"root ::= <{one}> <{two}>?")
    assert engine.complete(PROMPT, grammar=grammar, stop="2", logit_bias=tiny.NO_EOS).text == "1"
    with pytest.raises(GrammarError, match="stop string cut"):
        _ = engine.complete(PROMPT, grammar=grammar, stop="1").text


def test_a_slow_constraint_holds_up_only_its_own_reply(engine, monkeypatch):
    grammar, gate, accept = Grammar.regex("[0-9]{5}"), threading.Event(), Matcher.accept
    expected = engine.complete(PROMPT, grammar=grammar).text
    monkeypatch.setattr(helper, "PATIENCE_SECONDS", 0.001)
    monkeypatch.setattr(Matcher, "accept", lambda *arguments: gate.wait(60) and accept(*arguments))
    slow = engine.complete(PROMPT, grammar=grammar)
    assert len(engine.complete(PROMPT, max_tokens=20, logit_bias=tiny.NO_EOS).token_ids) == 20
    assert not slow.done
    gate.set()
    assert slow.text == expected


@pytest.mark.parametrize(("seconds", "fails"), [([2], True), ([3, 0, 0], True), ([0.4], False)])
def test_masks_that_stay_over_their_time_limit_end_only_their_own_reply(engine, monkeypatch, seconds, fails):
    clock = itertools.accumulate(step for each in itertools.cycle(seconds) for step in (0, each))
    monkeypatch.setattr(helper, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    asked = {"max_tokens": 40, "logit_bias": tiny.NO_EOS}
    slow = engine.complete(PROMPT, grammar=Grammar.gbnf('root ::= "a" root root | ""'), **asked)
    assert len(engine.complete(PROMPT, **asked).token_ids) == 40
    with pytest.raises(GrammarError, match="less ambiguous") if fails else contextlib.nullcontext():
        assert (set(slow.text), len(slow.token_ids)) == ({"a"}, 40)


@pytest.mark.parametrize(
    ("grammar", "shared"),
    [(Grammar.regex("(12){20}"), "_lexer"), (Grammar.gbnf('root ::= "12"{20} <|turn|>?'), "_machine")],
)
def test_a_reply_waits_for_a_busy_fork_of_its_grammar_without_stopping_others(engine, monkeypatch, grammar, shared):
    monkeypatch.setattr(helper, "PATIENCE_SECONDS", 0.001)
    with getattr(grammar.compile(engine._token_table), shared).lock:  # as a fork holds it for a slow mask
        waiting = engine.complete(PROMPT, grammar=grammar, logit_bias={1: 100})
        assert len(engine.complete(PROMPT, max_tokens=20, logit_bias=tiny.NO_EOS).token_ids) == 20
        assert not waiting.done
    assert waiting.text == "12" * 20


def test_a_grammar_that_ran_out_of_lexer_states_serves_later_replies(engine, monkeypatch):
    monkeypatch.setattr(lark_matcher, "_LIMITS", LLParserLimits(max_lexer_states=2000))
    grammar, rng = Grammar.regex("[01]*1[01]{20}"), random.Random(0)
    with pytest.raises(GrammarError, match="too many lexer states"):
        grammar.matches("".join(rng.choices("01", k=5000)))
    assert grammar.matches("1" * 21)
    with pytest.raises(GrammarError, match="too many lexer states"):
        for seed in range(50):
            _ = engine.complete(PROMPT, grammar=grammar, temperature=9, seed=seed, logit_bias=tiny.NO_EOS).text
    assert len(engine.complete(PROMPT, grammar=grammar, max_tokens=10).text) == 10


def test_token_references_name_control_and_ordinary_tokens(engine):
    grammar = Grammar.gbnf('root ::= <[40]> (!<|turn|>){3} <|turn|> "1"')
    ids = engine.complete(PROMPT, grammar=grammar, logit_bias={1: 100, 2: 100}).token_ids
    assert (len(ids), ids[0], ids[4]) == (6, 40, 2)
    assert not {1, 2} & set(ids[1:4])


@pytest.mark.parametrize(
    ("source", "reason"),
    [("<nope>", "not a token"), ("<[320]>", "not a token"), ("<eos>", "ends a reply")],
)
def test_a_token_that_cannot_be_honoured_is_refused_before_queueing(engine, source, reason):
    with pytest.raises(GrammarError, match=reason):
        engine.complete(PROMPT, grammar=Grammar.gbnf(f"root ::= {source}"))


@pytest.mark.parametrize("grammar", [Grammar.choice(["1\x04"]), Grammar.regex("1\x04")])
def test_an_empty_mask_fails_its_request_alone(folder, grammar):
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"]["unused"] = spec["model"]["vocab"].pop("\u0104")  # the byte 0x04
    tiny.edit_json(folder / "tokenizer.json", model=spec["model"])
    with mlx_engine.load(folder) as engine:
        plain = engine.complete(PROMPT, max_tokens=20, logit_bias=tiny.NO_EOS)
        with pytest.raises(GrammarError, match="No token"):
            _ = engine.complete(PROMPT, grammar=grammar).text
        assert len(plain.token_ids) == 20


def test_a_reused_grammar_or_schema_compiles_once(engine, monkeypatch):
    constraints = [{"grammar": Grammar.choice(["x"])}, {"schema": Point}, {"schema": SCHEMA}]
    first = [engine.complete(PROMPT, **constraint).text for constraint in constraints]
    monkeypatch.setattr(grammar_module, "LarkMatcher", None)
    assert [engine.complete(PROMPT, **constraint).text for constraint in constraints] == first


@pytest.mark.parametrize("options", [{"grammar": 'root ::= "a"'}, {"grammar": Grammar.regex("a"), "schema": {}}])
def test_a_constraint_is_never_skipped(engine, options):
    with pytest.raises(InvalidRequestError, match="grammar"):
        engine.complete(PROMPT, **options)


@pytest.mark.parametrize("pattern", ["(", "(?=a)a", r"(a)\1", r"[^\s\S]", r"\ba", "a\\", "a/\nx: /b"])
def test_a_regex_is_refused_or_stays_a_regex(pattern):
    if "x:" in pattern:
        assert Grammar.regex(pattern).matches(pattern)
    else:
        with pytest.raises(GrammarError):
            Grammar.regex(pattern)


def test_masks_follow_the_byte_table_of_a_real_vocabulary(real_tokenizer):
    gemma = real_tokenizer("gemma3")
    table = TokenTable.of_model(gemma, 262_208, gemma.eos_ids)
    mask = Grammar.gbnf("root ::= .+").compile(table).fork().mask()
    tokens = ("<table>", "<0xF0>", "\ufeff#", "<0xFF>", "<0x80>", "<start_of_turn>", "<end_of_turn>")
    assert [mask[gemma.token_to_id(token)] for token in tokens] == [True] * 3 + [False] * 4
    assert len(mask) == 262_208
    assert not mask[len(gemma) :].any()
