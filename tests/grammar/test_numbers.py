import json
import math
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_engine
from mlx_engine import Grammar, GrammarError
from mlx_engine.grammar.trial import Trial
from tests.scripted import calls, follow, script, spell_call, tool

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
        matcher, data = grammar._by_bytes.fork(), list(json.dumps(value).encode())
        assert (matcher.accept_prefix(data) == len(data) and matcher.is_satisfied) == (low <= value <= high), value


@pytest.mark.parametrize("says", ["0.9", "8.5e-05"])
def test_a_valid_number_is_left_as_the_model_wrote_it(ask, says):
    assert ask("plain", says, schema=UNIT).text == says


def test_a_model_that_means_a_number_out_of_bounds_is_not_pushed_into_an_exponent(ask):
    response = ask("plain", "8.5", schema=UNIT, logit_bias={1: 50})
    assert response.text.startswith("0.")
    assert 0 < response.parsed < 1
    assert len(response.token_ids) == response.usage.completion_tokens


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize(
    ("says", "digits"), [("1e3", "1000"), ("-2.5E+3", "-2500"), ("3.0", "3"), ("6.02e23", "602" + "0" * 21)]
)
def test_an_integer_in_another_spelling_keeps_its_value(ask, says, digits):
    response = ask("plain", says, schema={"type": "integer"})
    assert (response.text, response.parsed) == (digits, int(digits))
    assert ask("plain", f"[{says}]", schema={"items": {"enum": [int(digits), 10 * int(digits)]}}).text == f"[{digits}]"


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize(
    ("says", "schema"),
    [
        ("[0.5e3]", {"items": {"type": "integer"}}),
        ("0.5e3", {"type": "integer"}),
        ("-0.5e3", {"type": "integer"}),
        ("50e-1", {"enum": [5, 50]}),
        ("12500e-5", {"type": "number", "maximum": 10}),
    ],
)
def test_a_number_whose_start_was_sent_and_is_wrong_is_an_error(ask, says, schema):
    with pytest.raises(GrammarError, match=re.escape(says.strip("[-]"))):
        _ = ask("plain", says, schema=schema).text


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize(
    ("says", "schema", "value"),
    [
        ("0.6e3", {"type": "integer", "minimum": 500}, 600),
        ("-0.6e3", {"type": "integer", "maximum": -500}, -600),
        ("0.6e3", {"enum": [600, 700]}, 600),
        ("0.006125e5", {"type": "number", "minimum": 500}, 612.5),
        ("12500e-5", UNIT, 0.125),
    ],
)
def test_a_number_of_which_nothing_was_sent_keeps_its_value_in_any_spelling(ask, says, schema, value):
    assert ask("plain", says, schema=schema).parsed == value
    assert ask("plain", f"[{says}]", schema={"items": schema}).parsed == [value]


@pytest.mark.parametrize(
    ("family", "before"), [("harmony", "<|channel|>final<|message|>"), ("gemma", "<|channel>thought\nHm<channel|>")]
)
@pytest.mark.parametrize("end", [". So", "\n"])
def test_a_number_may_start_right_after_a_marker(engines, ask, family, before, end):
    seven = {engines(family).tokenizer.token_to_id("7"): 50}
    assert ask(family, f"{before}42{end}", schema={"type": "number"}, logit_bias=seven, thinking=True).parsed == 42


def test_a_respelt_number_ends_though_the_model_would_add_digits(engines, monkeypatch):
    follow(monkeypatch, engines("plain"), lambda text: "0" if text.startswith("6") else "0.6e3\n"[len(text) :])
    assert engines("plain").complete([5], schema={"type": "integer", "minimum": 500}, max_tokens=9).text == "600"


def test_a_zero_that_is_out_of_bounds_is_chosen_again(engines, ask):
    seven = {engines("plain").tokenizer.token_to_id("7"): 50}
    assert ask("plain", "[0]", schema={"items": {"type": "integer", "minimum": 1}}, logit_bias=seven).parsed == [7]


@pytest.mark.parametrize(("says", "max_tokens"), [("0", 1), ("0", 9), ("0.0", 9), ("0.", 9), ("0.5", 9), ("0.5e3", 1)])
def test_a_zero_that_starts_no_other_integer_ends_the_reply(ask, says, max_tokens):
    response = ask("plain", says, schema={"type": "integer"}, max_tokens=max_tokens)
    assert (response.text, response.finish_reason) == ("0", "stop")


@pytest.mark.parametrize("max_tokens", [2, 3, 4, 20])
def test_what_is_no_integer_is_taken_back_whatever_the_limit(ask, max_tokens):
    response = ask("plain", "2.5e0", schema={"type": "integer"}, max_tokens=max_tokens)
    assert (response.text, response.finish_reason) == ("2", "stop")


@pytest.mark.parametrize("max_tokens", [2, 3, 4, 5])
def test_a_limit_cuts_an_integer_in_another_spelling_as_it_would_cut_its_digits(ask, max_tokens):
    response = ask("plain", "2.5e3", schema={"type": "integer"}, max_tokens=max_tokens)
    assert (response.text, response.finish_reason) == ("2500"[:max_tokens], "stop" if max_tokens > 4 else "length")


@pytest.mark.parametrize(
    ("says", "schema", "text"), [("2.5e3", {"type": "integer"}, "2"), ("25.5", {"type": "number"}, "25.")]
)
def test_the_end_of_the_context_cuts_a_trial_short(checkpoint, monkeypatch, says, schema, text):
    with mlx_engine.load(checkpoint(), context_length=8) as engine:
        script(monkeypatch, engine, says)
        response = engine.complete([5] * 5, schema=schema)
        assert (response.text, response.finish_reason) == (text, "length")


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("says", "schema", "value"),
    [
        *((f"42{end}", {"type": "integer"}, 42) for end in ("\n", ". Done", ", or so", " kg", "%")),
        *((f"42{end}", {"type": "number"}, 42) for end in (".", ". Done")),
        ("0.9\n", UNIT, 0.9),
        ("0.6e3\n", {"type": "number", "minimum": 500}, 600),
        ("8.5e-1\n", UNIT, 0.85),
        ("10\n", {"enum": [10, 107]}, 10),
        ("[42 ]", {"type": "array", "items": {"type": "integer"}, "maxItems": 1}, [42]),
        ('{"a": 42, "b', {"type": "object", "properties": {"a": {}}, "additionalProperties": False}, {"a": 42}),
    ],
)
def test_a_number_that_the_model_ends_in_a_forbidden_way_gains_no_digit(engines, ask, says, schema, value, temperature):
    second_choice = {
        engines("plain").tokenizer.token_to_id(char): bias for char, bias in (("7", 50), ("]", 20), ("}", 20))
    }
    assert ask("plain", says, schema=schema, logit_bias=second_choice, temperature=temperature).parsed == value


@pytest.mark.parametrize(("says", "value"), [("1,250,000", 1_250_000), ("12 500", 12_500), ("1,250, or", 1250)])
def test_thousands_in_groups_keep_their_value(engines, ask, says, value):
    closes = {engines("plain").tokenizer.token_to_id("}"): 20, 3: 10}
    assert ask("plain", says, schema={"type": "integer"}, logit_bias=closes).parsed == value
    schema = {"properties": {"a": {"type": "integer"}}, "additionalProperties": False}
    assert ask("plain", f'{{"a": {says}}}', schema=schema, logit_bias=closes).parsed == {"a": value}


def priced(kind):
    """Its second value is fixed, as a script loses its place once a comma is taken out."""
    properties = {"price": kind, "count": {"const": 2}}
    return {"properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize(
    ("says", "kind", "value"),
    [
        ("1,250", "integer", 1250),
        ("-1,250,000", "integer", -1_250_000),
        ("1,25,000", "integer", 125_000),
        ("1,250.75", "number", 1250.75),
        ("1 250.75", "number", 1250.75),
        ("1,250.75", "integer", 1250),
        ("12,5", "number", 12.5),
        ("0,125", "number", 0.125),
        ("1234,5678", "number", 1234.5678),
        ("12,50", "integer", 12),
        ("1,5e3", "integer", 1500),
        ("1,250E2", "integer", 125000),
        ("1,2345e2", "integer", 123),
        ("1,2,3", "number", 1),
        ("1", "integer", 1),
    ],
)
def test_a_comma_within_a_number_does_not_start_the_next_key(ask, says, kind, value):
    response = ask("plain", f'{{"price": {says}, "count": 2}}', schema=priced({"type": kind}))
    assert response.text == json.dumps({"price": value, "count": 2})


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_nor_does_it_in_a_call(ask, family):
    says = spell_call(family, "buy", {"price": 1250, "count": 2}).replace("1250", "1,250")
    tools = [tool("buy", **priced({"type": "integer"}))]
    response = ask(family, says, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert calls(response) == [("buy", {"price": 1250, "count": 2})]


TALLY = "<|tool_call>call:tally{%s}<tool_call|>"
FREE_KEYS = [tool("tally", {}, additionalProperties=True)]


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize(
    ("says", "arguments"),
    [
        ("price:1,250", {"price": 1250}),
        ("price:1,250,000.5,count:2", {"price": 1250000.5, "count": 2}),
        ("price:-12,5,count:2", {"price": -12.5, "count": 2}),
        ("price:1,5e3", {"price": 1500}),
        ("a:{price:1,250},b:2", {"a": {"price": 1250}, "b": 2}),
        ('price:1,250,<|"|>a<|"|>:2', {"price": 1250, "a": 2}),
        ("200:1,404:2,500:3", {"200": 1, "404": 2, "500": 3}),
        ("price:1,2fa:0,5e3:1,2.5:2", {"price": 1, "2fa": 0, "5e3": 1, "2.5": 2}),
        ("a:1,10 High St, Bath:2", {"a": 1, "10 High St, Bath": 2}),
        ('a:<|"|>b:1,250,c:1,5}<|"|>,d:[1,250]', {"a": "b:1,250,c:1,5}", "d": [1, 250]}),
    ],
)
def test_gemmas_digits_after_a_comma_end_as_a_number_or_as_a_key(engines, monkeypatch, says, arguments):
    engine, says = engines("gemma"), TALLY % says

    def goes_on(text):
        """With the rest of `says`, though the engine may have respelt the price."""
        price = re.search(r"price:(-?[0-9][0-9,.e]*[0-9])(?=[,}])", says)
        if says.startswith(text) or not price:
            return says[len(text) :]
        return says[price.end() :][len(text[price.start(1) :].lstrip("-0123456789.e")) :]

    follow(monkeypatch, engine, goes_on)
    for prompt in ("Hi", says):  # the second gives it guesses
        assert calls(engine.chat(prompt, tools=FREE_KEYS, max_tokens=99)) == [("tally", arguments)]


@pytest.mark.parametrize("listed", ["2fa", "count"])
def test_nor_does_a_listed_key_take_them(ask, listed):
    tools = [tool("tally", {"price": {"type": "integer"}, listed: {"type": "integer"}})]
    assert calls(ask("gemma", TALLY % "price:1,250", tools=tools)) == [("tally", {"price": 1250})]
    assert calls(ask("gemma", TALLY % "price:1,250:3", tools=tools))[0][1]["price"] == 1


def test_digits_that_could_be_read_in_two_ways_are_an_error(ask):
    with pytest.raises(GrammarError, match="comma"):
        calls(ask("gemma", TALLY % "price:1,250,404:2", tools=FREE_KEYS))


def test_a_comma_whose_number_cannot_be_used_is_tried_only_once(ask):
    assert ask("plain", '{"price": 12,5}', schema=priced({"type": "integer"})).parsed["price"] == 12
    assert ask("plain", '{"price": 1,250}', schema=priced({"type": "integer", "maximum": 9})).parsed["price"] == 1


@pytest.mark.usefixtures("cheap_drafts")
def test_a_comma_between_the_numbers_of_a_list_stays_one(ask):
    pair = {"type": "array", "items": {"type": "number"}, "minItems": 2}
    assert ask("plain", "[1,250]", schema=pair).parsed == [1, 50]  # the script's 2 stands where the space must
    for says in ("[48,5]", "[48,110]", "[48,11.5]", "[48,3,-4]"):
        assert ask("plain", says, schema=pair | {"minItems": 1, "maxItems": 1}).parsed == [48]
    mixed = {"type": "array", "prefixItems": [{"type": "integer"}, {"const": "a"}], "minItems": 2, "maxItems": 2}
    assert ask("plain", "[3,500]", schema=mixed).parsed == [3, "a"]


@pytest.mark.parametrize(("says", "most", "kept"), [("a: 1,250, or 1. So", 99, 18), ("10,5", 3, 3)])
def test_a_comma_or_point_in_a_string_is_left_alone(ask, says, most, kept):
    assert ask("plain", f'"{says}"', schema={"type": "string", "maxLength": most}).parsed == says[:kept]


def test_a_digit_that_is_only_the_second_choice_after_a_comma_is_not_taken(engines, ask):
    seven = {engines("plain").tokenizer.token_to_id("7"): 50}
    assert ask("plain", '{"price": 1,\n', schema=priced({"type": "number"}), logit_bias=seven).parsed["price"] == 1


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize("price", [987, 9.7])
def test_a_held_comma_or_point_costs_no_pass(checkpoint, monkeypatch, price):
    def passes():
        with mlx_engine.load(checkpoint()) as engine:
            script(monkeypatch, engine, json.dumps({"price": price, "count": 2}))
            assert engine.complete([5], schema=priced({"type": "number"})).parsed["price"] == price
            return engine.stats().forward_passes

    held = passes()
    monkeypatch.setattr(Trial, "_is_mark", lambda *_: False)
    assert held == passes() < 12


@pytest.mark.parametrize("max_tokens", [11, 12, 13])
def test_a_limit_cuts_at_a_held_comma_as_anywhere_else(ask, max_tokens):
    says = '{"price": 1, "count": 2}'
    response = ask("plain", says, schema=priced({"type": "integer"}), max_tokens=max_tokens)
    assert (response.text, response.finish_reason) == (says[:max_tokens], "length")


def test_a_separator_before_more_digits_does_not_end_a_number(engines, ask):
    seven = {engines("plain").tokenizer.token_to_id("7"): 50}
    assert ask("plain", "555-12", schema={"type": "integer"}, logit_bias=seven).parsed == 555712


@pytest.mark.parametrize(("says", "pattern"), [("1e3", "^[0-9]+$"), ("1-3", "^[0-9X]{3}$"), ("1%3", "^[0-9a-f]{3}$")])
def test_digits_in_a_string_are_no_number(engines, ask, says, pattern):
    seven = {engines("plain").tokenizer.token_to_id("7"): 50}
    assert ask("plain", f'"{says}"', schema={"type": "string", "pattern": pattern}, logit_bias=seven).parsed == "173"


def test_a_listed_number_is_whole_at_the_limit(ask):
    assert ask("plain", "0.5000", schema={"enum": [0.5, 0.9]}, max_tokens=3).parsed == 0.5


@pytest.mark.usefixtures("cheap_drafts")
@pytest.mark.parametrize(
    ("says", "members"),
    [
        ("1e-3", [0.1, 0.001, 1]),
        ("1e-4", [0.0001, 0.00001]),
        ("0.00005", [5, 5e-05]),
        ("1.5e3", [1.5, 1500]),
        ("1.50", [1.5, 1.55]),
        ("1", [0.001, 1]),
    ],
)
def test_a_listed_number_may_be_spelt_in_any_way(ask, says, members):
    assert ask("plain", says, schema={"enum": members}).parsed == float(says)
    assert ask("plain", f"[{says}]", schema={"items": {"enum": members}}).parsed == [float(says)]


def test_a_real_model_keeps_its_number_whatever_ends_or_divides_it(smol_folder):
    with mlx_engine.load(smol_folder) as engine:
        asked = {"schema": {"type": "integer", "minimum": 0, "maximum": 1000}, "temperature": 0}
        assert engine.complete("Ages:\n31\n31\n31\n", **asked).parsed == 31
        asked["schema"] = priced({"type": "integer"})
        assert engine.complete('{"price": 1,250, "count": 2}\n' * 3, **asked).parsed["price"] == 1250


@pytest.mark.usefixtures("cheap_drafts", "small_blocks")
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])  # the second cannot rewind
def test_numbers_on_trial_come_out_alike_alone_and_in_a_batch_with_guesses(checkpoint, family):
    rng, items = random.Random(family), [{"type": "integer"}, UNIT, CENTS, {"enum": [5e-05, 0.5, 1, 20]}]
    with mlx_engine.load(checkpoint(family), speculate=False, prefix_cache=False) as plain:
        characters = plain.tokenizer.encode("0125.e-, ]\n")
        cases = [
            {
                "schema": rng.choice(
                    [item := rng.choice(items), {"type": "array", "items": item, "minItems": 3}, priced(item)]
                ),
                "logit_bias": {token: rng.uniform(4, 7) for token in characters},
                **{"max_tokens": rng.choice([1, 3, 8, 20, 40]), "temperature": 1, "seed": seed},
                "frequency_penalty": rng.choice([0, 0.5]),
            }
            for seed in range(36)
        ]

        def outcome(response):
            try:
                return response.text, response.finish_reason
            except GrammarError as error:
                return str(error), "error"

        alone = [outcome(plain.complete("[1, 20, 0.5, 1, 20, ", **case)) for case in cases]
    with mlx_engine.load(checkpoint(family)) as engine:
        assert list(map(outcome, [engine.complete("[1, 20, 0.5, 1, 20, ", **case) for case in cases])) == alone
    for case, (text, reason) in zip(cases, alone, strict=True):
        assert reason == "error" or len(text) <= case["max_tokens"]
        assert reason != "stop" or Grammar.json_schema(case["schema"]).matches(text)
    assert {"stop", "length"} <= {reason for _, reason in alone}


@pytest.mark.parametrize("step", [9973, 123456789, 2**31 - 1, 10**300, 0.123456789, 1234.5678, 5e-324])
def test_any_multiple_of_compiles_and_is_held_or_checked(step):
    grammar = Grammar.json_schema({"type": "number", "multipleOf": step})
    assert grammar.matches(json.dumps(2 * step))
    assert step < 1e-300 or not grammar.matches("7")
