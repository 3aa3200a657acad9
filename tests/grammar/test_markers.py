"""Qwen writes <think> and <tool_call> as single tokens, even where it means their characters."""

import json
import re

import pytest

import mlx_engine
from mlx_engine import Grammar
from mlx_engine.grammar.tokens import TokenTable
from tests import scripted, tiny
from tests.scripted import calls, spell_call, tool

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
WRITE = [tool("write", {"text": {"type": "string"}})]
pytestmark = pytest.mark.usefixtures("cheap_drafts")


@pytest.fixture(scope="module", params=["qwen", "xml"])
def qwen(request, tmp_path_factory):
    template = scripted.SMALL_TEMPLATES[request.param] + "{# </tool_call> #}"
    folder = scripted.write_model(tmp_path_factory.mktemp("qwen"), request.param, template)
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    flagged = [each | {"special": each["content"] not in TAGS} for each in tokens]
    tiny.edit_json(folder / "tokenizer.json", added_tokens=flagged)
    with mlx_engine.load(folder) as engine:
        yield engine, request.param


@pytest.fixture
def reply(qwen, monkeypatch):
    """`{tag}` in `says` is a tag that is meant as text. The script leaves room for its characters."""

    def run(says, tag="<think>", messages="Hi", **options):
        engine = qwen[0]
        scripted.script(monkeypatch, engine, says.replace("{tag}", tag + "_" * (len(engine.tokenizer.encode(tag)) - 1)))
        response = engine.chat(messages, **{"max_tokens": 200, **options})
        response.wait()
        return response

    return run


@pytest.mark.parametrize("tag", TAGS)
def test_within_a_string_a_marker_is_its_characters(qwen, reply, tag):
    response = reply(spell_call(qwen[1], "write", {"text": "{tag}a\n{tag}"}), tag, tools=WRITE)
    assert (calls(response), response.reasoning) == ([("write", {"text": f"{tag}a\n{tag}"})], "")
    assert reply('["a {tag}"]', tag, schema={"type": "array"}).parsed == [f"a {tag}"]


def test_so_it_is_in_an_answer_beside_tools(reply):
    response = reply("Use {tag} here.", tools=WRITE)
    assert (response.text, response.reasoning) == ("Use <think> here.", "")


@pytest.mark.parametrize("grammar", [Grammar.regex(".*"), Grammar.gbnf("root ::= [^\\n]+")], ids=["regex", "gbnf"])
def test_and_under_any_other_constraint(reply, grammar):
    assert reply("a {tag} b", grammar=grammar, thinking=False).text == "a <think> b"
    assert reply("{tag}", "<tool_call>", grammar=Grammar.choice(["<tool_call>", "other"])).text == "<tool_call>"


def test_and_in_an_empty_pair_of_tags(reply):
    assert reply("Use <tool_call>{tag} tags.", "</tool_call>", tools=WRITE).text == "Use <tool_call></tool_call> tags."


def test_and_in_reasoning(reply):
    assert reply("<think>\nA {tag} tag.\n</think>\n\nOk", tools=WRITE).reasoning == "A <think> tag."


@pytest.mark.parametrize("constraint", [{"tools": WRITE}, {"grammar": Grammar.regex(".*")}], ids=["tools", "regex"])
def test_and_at_the_start_of_a_reply_that_continues_a_message(reply, constraint):
    messages = [{"role": "user", "content": "Which tag?"}, {"role": "assistant", "content": "It is `"}]
    response = reply("{tag}`.", messages=messages, continue_final_message=True, **constraint)
    assert (response.text, response.reasoning) == ("<think>`.", "")


def test_and_at_the_start_of_raw_text(qwen, monkeypatch):
    scripted.script(monkeypatch, qwen[0], "<think>" + "_" * (len(qwen[0].tokenizer.encode("<think>")) - 1) + "a")
    assert qwen[0].complete("It is ", grammar=Grammar.regex(".*")).text == "<think>a"


def test_it_stays_masked_where_its_characters_would_break_the_schema(reply):
    schema = {"type": "string", "pattern": "^a[<>0-9]$"}
    assert re.fullmatch("a[<>0-9]", reply('"a<think>"', schema=schema).parsed)


def test_it_cannot_start_a_reply_whose_thinking_is_off(reply):
    response = reply("{tag}Hm", tools=WRITE, thinking=False, max_tokens=12)
    assert "<think>" not in response.text + response.reasoning


def test_reasoning_must_end_before_a_call(reply):
    response = reply("<think>\nHm {tag}", "<tool_call>", tools=WRITE, max_tokens=20)
    assert response.reasoning.startswith("Hm")
    assert "<tool_call>" not in response.reasoning


def test_a_token_that_is_flagged_special_is_never_text(reply):
    assert "<|im_start|>" not in reply('"a{tag}"', "<|im_start|>", schema={"type": "string"}, max_tokens=20).text


def test_the_real_vocabulary_has_these_markers_and_no_turn_marker(real_tokenizer):
    tokenizer = real_tokenizer("qwen3")
    table = TokenTable.of_model(tokenizer, len(tokenizer), tokenizer.eos_ids)
    spelt = {tokenizer.id_to_token(row): tokenizer.decode(tokens) for row, tokens in table.spellings.items()}
    assert [spelt.get(tag) for tag in (*TAGS, "<|im_start|>", "<|im_end|>")] == [*TAGS, None, None]
