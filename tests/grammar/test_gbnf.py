import json
import pickle
import random
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_engine import Grammar, GrammarError
from mlx_engine.grammar.gbnf import translation
from mlx_engine.grammar.tokens import TokenTable

# grammar, accepted, rejected
TABLE = [
    (r"root ::= [^\n].+", ["ab", "a\n", "🙂🙂"], ["", "a", "🙂", "\na"]),
    ('root ::= " "? ("true" | "false" | "yes" | "no")', [" yes", "no"], ["  no", "yes!", "y"]),
    ('root ::= "a"{2} "b"{1,} "c"{0,2} "d"? "e"* "f"+', ["aabf", "aabbccdeeff"], ["abf", "aabcccf", "aab"]),
    (r'root ::= "\x41\u00e9\U0001F642" [\]\-x-] [^a-y]', ["Aé🙂-z", "Aé🙂]\n"], ["Aé🙂xa"]),
    ('\ufeff# note\r\nroot ::= x ( # in\r\n "b" |\r\n )\r\n\r\nx ::= | "a"\r\n', ["", "ab", "b"], ["ba"]),
    ('root ::= "(" root ")" root | ""', ["", "(())()"], ["(", ")("]),
    ('root ::= [0-9]+ "0" | "[" root "]"', ["100", "[[00]]"], ["0", "[101]"]),
    ('root ::= "x" " "* inner\ninner ::= " y" | "<" inner ">"', ["x y", "x   y", "x < y>"], ["xy"]),
    ('root ::= [あ-ん]+ tail\ntail ::= [ア-ン] | "(" tail ")"', ["あいア", "あ(ン)"], ["あい", "ア"]),
    ('root ::= "{" (.+ | root)* "}"', ["{}", "{}}", "{a{}"], ["{a", "}"]),
    ('root ::= a\na ::= "x" b | "."\nb ::= "y" a', ["xyxy.", "xy" * 300 + "."], ["xy", "x."]),
    ("root ::= [éè] | ([aé] | [èé])", ["a", "è"], ["ê"]),
    ('root ::= ("a"{0,1000}){0,100} "b"+?', ["a" * 3000, "abb"], ["ba"]),
    ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
    ('root ::= <think> (!</think>)* </think> "ok"', ["<think>a\n</think>ok"], ["<think></think></think>ok"]),
    ('root ::= <x> "a" | "<x>b" | !<x> "c"', ["<x>a", "<x>b", "zc"], ["<x>c", "za"]),
    ('root ::= x{0,300} "."\nx ::= "a"{0,300} "b"', ["ab" * 300 + "."], ["ab" * 301 + ".", "a" * 301 + "b."]),
    ('root ::= "a"? "a"? "b"{2,3} "b"{2,3} root?', ["aabbbb", "b" * 6], ["aaabbbb", "bbb", "b" * 7]),
]


@pytest.mark.parametrize(("source", "accepted", "rejected"), TABLE, ids=range(len(TABLE)))
def test_a_grammar_accepts_and_rejects(source, accepted, rejected):
    grammar = Grammar.gbnf(source)
    assert [text for text in accepted + rejected if grammar.matches(text)] == accepted


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "no rule named root"),
        ('root ::= "a" thing', "column 14: The rule thing is not defined"),
        (r'root ::= "\d"', "Unknown escape"),
        ('root ::= ("a"', r"This \( is never closed"),
        ('root ::= "a"{3,2}', "below the lower"),
        ('root ::= "a" root', "root can never finish"),
        ('root ::= "a" | loop\nloop ::= "b" loop', "loop can never finish"),
        (r"root ::= [^\x00-\U0010FFFF]", "can never finish"),
        ('root ::= "a"? root "b" | "c"', "left-recursive"),
        ("root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000, "limit of 100"),
        ('root ::= "a"' + "{2,}" * 20_000, "limit of 100"),
        ('root ::= (("a"{0,1000}){0,1000}){0,1000}', "limit of 100,000"),
        ('root ::= x{0,1000}\nx ::= "a"{0,1000}', "limit of 100,000"),
        ('root ::= "' + "a" * 500_000 + '"', "limit of 500,000"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_grammar_is_refused_with_the_reason(source, reason):
    with pytest.raises(GrammarError, match=reason):
        Grammar.gbnf(source)


@pytest.mark.parametrize("link", ['"a" r{}', '"a" r{} "b" | "(" root ")"'])
def test_a_chain_of_5000_rules_works(link):
    rules = [f"r{n} ::= {link.format(n + 1)}" for n in range(5000)]
    grammar = Grammar.gbnf("\n".join(["root ::= r0", *rules, 'r5000 ::= "."']))
    text = "a" * 5000 + "." + "b" * 5000 * ("b" in link)
    assert grammar.matches(text)
    assert not grammar.matches(text[1:])


def test_rules_that_double_at_every_level_are_never_written_out():
    rules = [f"r{n} ::= r{n + 1} r{n + 1}" for n in range(60)]
    assert Grammar.gbnf("\n".join(["root ::= r0", *rules, 'r60 ::= "a"'])).first_mismatch("aab") == 2


_PIECES = [
    *'"[]^-\\(){},|*+?.#\n\r <>!\0\ud800é',
    "root",
    " ::= ",
    "\nroot ::= ",
    "x",
    "0",
    "7",
    '"a"',
    r"\x4",
    "<[3]>",
]


@settings(max_examples=500)
@given(pieces=st.lists(st.sampled_from(_PIECES), max_size=14))
def test_the_parser_raises_nothing_but_grammar_errors(pieces):
    try:
        assert isinstance(Grammar.gbnf("root ::= " + "".join(pieces)), Grammar)
    except GrammarError as error:
        assert "panic" not in str(error)


LETTERS = "abéè"  # the last two share their first byte


def random_expression(rng, depth, repeats):
    """`repeats` is their share of the expressions."""
    roll = rng.random()
    if depth == 0 or roll < 0.15:
        text, subset = "".join(rng.choices(LETTERS, k=rng.randint(0, 3))), "".join(rng.sample(LETTERS, 2))
        return rng.choice([("text", text), ("text", text), ("class", subset), ("rule", rng.choice(["root", "x", "y"]))])
    if roll < 1 - repeats:
        items = tuple(random_expression(rng, depth - 1, repeats) for _ in range(rng.randint(2, 3)))
        return (rng.choice(["all", "any"]), items)
    counts = rng.choice([(0, 1), (0, ""), (1, ""), (2, ""), (2, 3), (0, 2), (1, 3), (1, 6)])
    return ("repeat", (random_expression(rng, depth - 1, repeats), *counts))


def written(expression):
    kind, value = expression
    if kind in ("all", "any"):
        return "(" + (" " if kind == "all" else " | ").join(map(written, value)) + ")"
    if kind == "repeat":
        return f"({written(value[0])}){{{value[1]},{value[2]}}}"
    return {"text": f'"{value}"', "class": f"[{value}]", "rule": value}[kind]


def recognise(rules, text):
    """Whether `text` matches, and whether it can be continued to a match. Works a character at a time."""
    beyond = len(text) + 1

    @cache
    def ends(expression, start):
        kind, value = expression
        if start == beyond:
            return {beyond}
        if kind == "class":
            return {start + 1} if start == len(text) or text[start] in value else set()
        if kind == "text":
            return {min(start + len(value), beyond)} if value.startswith(text[start : start + len(value)]) else set()
        if kind == "rule":
            return ends(rules[value], start)
        if kind == "any":
            return {end for item in value for end in ends(item, start)}
        items, least = (value, len(value)) if kind == "all" else ([value[0]] * (value[2] or beyond + 2), value[1])
        places, found = {start}, {start} if least == 0 else set()
        for count, item in enumerate(items, 1):
            places = {end for place in places for end in ends(item, place)}
            found |= places if count >= least else set()
        return found

    reached = ends(rules["root"], 0)
    return len(text) in reached, bool(reached & {len(text), beyond})


def check_random_grammars(seed, count, repeats):
    """Walks each grammar's masks, over tokens of one and two letters, beside the recogniser."""
    words = [*LETTERS, *(first + second for first in LETTERS for second in LETTERS)]
    table = TokenTable([word.encode() for word in [*words, "<eos>"]], [], [len(words)], lambda _: [], {}.get)
    rng = random.Random(seed)
    while count:
        rules = {name: random_expression(rng, 3, repeats) for name in ("root", "x", "y")}
        source = "\n".join(f"{name} ::= {written(body)}" for name, body in rules.items())
        try:
            grammar = Grammar.gbnf(source)
        except GrammarError as error:
            assert re.search("left-recursive|never finish", str(error)), source
            continue
        count -= 1
        for _ in range(3):
            matcher, text = grammar.compile(table).fork(), ""
            while len(text) < 9:
                if rng.random() < 0.5:
                    matcher.forced_tokens(4)  # asking must change nothing
                is_match = recognise(rules, text)[0]
                allowed = [recognise(rules, text + word)[1] for word in words]
                assert grammar.matches(text) == is_match, (source, text)
                assert matcher.mask().tolist() == [*allowed, is_match], (source, text)
                if not any(allowed):
                    break
                token = rng.choices(range(len(words)), allowed)[0]
                matcher.accept(token)
                text += words[token]


@pytest.mark.parametrize(("seed", "repeats", "lexed"), [(0, 0.2, 500), (1, 0.45, 500), (2, 0.2, -1), (3, 0.45, -1)])
def test_masks_equal_those_of_a_character_level_recogniser(monkeypatch, seed, repeats, lexed):
    monkeypatch.setattr(translation, "_MOST_LEXED_TURNS", lexed)  # at -1, none is left to llguidance
    check_random_grammars(seed, 40, repeats)


@pytest.mark.parametrize("seed", range(3))
def test_a_class_allows_exactly_the_bytes_that_start_its_characters(seed):
    rng, edges = random.Random(seed), [0x7F, 0x7FF, 0xFFF, 0xD7FF, 0xDFFF, 0xFFFF, 0x1D800, 0x3FFFF, 0x10FF00]
    points = sorted({edge + rng.choice([-64, -1, 0, 1, 2, 63]) for edge in edges * 2} - {*range(0xD800, 0xE000)})
    ranges = list(zip(points[::2], points[1::2], strict=False))
    members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    inside = (code for low, high in ranges for code in range(low, high + 1) if not 0xD800 <= code < 0xE000)
    starts = {data[:length] for data in map(str.encode, map(chr, inside)) for length in range(1, 5)}
    near = [chr(point + step).encode(errors="surrogatepass") for point in points + edges for step in range(-2, 3)]
    near += [b"\xc0\x80", b"\xe0\x80", b"\xf4\x90"]  # too long a spelling, or past the last code point
    tokens = sorted({data[:length] for data in near for length in range(1, 5)})
    table = TokenTable(tokens, [], [], lambda _: [], {}.get)
    mask = Grammar.gbnf(f'root ::= [{members}] root | "\\x00"').compile(table).mask()
    assert mask.tolist() == [token in starts for token in tokens]


@pytest.mark.parametrize(
    ("source", "taken", "allowed"),
    [
        ('<[0]> "b" | "a" "c"', "a", "b c"),
        ('<[2]> "c" | "a" "b" "a"', "ab", "a c"),
        ('<[2]> "c" | "a" "b" "a"', "a b", "a"),
        ('(!<x>)* <y> "a"', "", "a b ab c <y>"),
        ('(!<x>)* <y> "a"', "<y> a", "a b ab c <y> <eos>"),
        ("[a-b]+ !<[3]>", "a", "a b ab <x> <y>"),
        ("[a-b]+ !<[3]>", "a <x>", "<eos>"),
        ('.* <x> "c"', "", "a b ab c <x>"),
    ],
)
def test_tokens_and_characters_may_compete(source, taken, allowed):
    words = ["a", "b", "ab", "c", "<x>", "<y>", "<eos>", ""]
    table = TokenTable([word.encode() for word in words], [4, 5], [6], lambda _: [], words.index)
    matcher = Grammar.gbnf(f"root ::= {source}").compile(table).fork()
    for word in taken.split():
        matcher.accept(words.index(word))
    assert [word for word, is_in in zip(words, matcher.mask(), strict=True) if is_in] == allowed.split()
    assert [matcher.count_allowed([token]) for token in range(6)] == matcher.mask()[:6].tolist()


@pytest.fixture(scope="module")
def shared_cases(shared):
    files = sorted((shared / "grammar").glob("*.jsonl"))
    cases = [json.loads(line) for file in files for line in file.read_bytes().split(b"\n") if line]
    assert len(cases) == 74
    return cases


def test_llama_cpps_answers_through_matches(shared_cases):
    for case in shared_cases:
        if case.get("invalid"):
            with pytest.raises(GrammarError):
                Grammar.gbnf(case["grammar"])
        else:
            grammar = Grammar.gbnf(case["grammar"])
            assert list(filter(grammar.matches, case["accept"] + case["reject"])) == case["accept"], case["name"]


@pytest.mark.parametrize("name", ["gemma3", "llama3"])
def test_llama_cpps_answers_through_the_masks_of_a_real_vocabulary(shared_cases, real_tokenizer, name):
    tokenizer = real_tokenizer(name)
    table = TokenTable.of_model(tokenizer, len(tokenizer), tokenizer.eos_ids)

    def passes(constraint, text):
        matcher = constraint.fork()
        for token in tokenizer.encode_exactly(text):
            if not matcher.mask()[token]:
                return False
            matcher.accept(token)
        return matcher.mask()[max(tokenizer.eos_ids)]

    for case in (case for case in shared_cases if not case.get("invalid")):
        constraint = Grammar.gbnf(case["grammar"]).compile(table)
        texts = case["accept"] + case["reject"]
        assert [text for text in texts if passes(constraint, text)] == case["accept"], case["name"]


def test_a_name_may_have_underscores_and_a_line_may_start_with_a_bar():
    grammar = Grammar.gbnf('root ::= "red"\n  | my_word\nmy_word ::= "green"')
    assert [grammar.matches(text) for text in ("red", "green", "")] == [True, True, False]


def test_a_syntax_error_can_cross_to_another_process():
    with pytest.raises(GrammarError) as raised:
        Grammar.gbnf("root ::= (")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), copy.column) == (type(raised.value), str(raised.value), raised.value.column)
