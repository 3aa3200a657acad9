import contextlib

import mlx.core as mx
import pytest
from mlx_lm.convert import convert
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

import mlx_engine
from tests.scripted import calls, tool

pytestmark = pytest.mark.real_model


def assert_greedy_ids_equal_mlx_lms(folder, prompts, count):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    with mlx_engine.load(folder, dtype="float32") as engine:
        responses = [engine.complete(prompt, max_tokens=count) for prompt in prompts]
        for prompt, response in zip(prompts, responses, strict=True):
            assert len(response.token_ids) == count
            steps = generate_step(mx.array(engine.tokenizer.encode_raw(prompt)), model, max_tokens=count)
            assert response.token_ids == [token for token, _ in steps]


def test_full_precision_ids_equal_mlx_lms(smol_folder):
    assert_greedy_ids_equal_mlx_lms(smol_folder, ["Why is the sky blue? Because", "def fibonacci(n):"], 16)


@pytest.mark.slow
def test_four_bit_ids_equal_mlx_lms(smol_folder, tmp_path):
    convert(str(smol_folder), str(tmp_path / "4-bit"), quantize=True, q_bits=4)
    assert_greedy_ids_equal_mlx_lms(tmp_path / "4-bit", ["Once upon a time"], 12)


@pytest.fixture(scope="module")
def smol(smol_folder):
    with mlx_engine.load(smol_folder, dtype="float32") as engine:
        yield engine


def test_a_chat_answers_stops_and_honours_a_stop_string(smol):
    whole, cut = (smol.chat("What is the capital of France?", stop=stop) for stop in (None, "ari"))
    assert (whole.text, whole.finish_reason) == ("The capital of France is Paris.", "stop")
    assert cut.text == "The capital of France is P"


def test_a_mask_leaves_a_real_models_valid_answers_alone(smol):
    unit = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    cents = {"type": "number", "multipleOf": 0.01, "exclusiveMaximum": 100}
    person = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
    cases = [
        ("Extract as JSON: The probability is 0.9", {"probability": unit}, '{"probability": 0.9}'),
        ("Extract as JSON: The price is 99.99", {"price": cents}, '{"price": 99.99}'),
        (
            'Copy this JSON: {"name": "Ann", "city": "Oslo", "age": 31}',
            person,
            '{"name": "Ann", "age": 31, "city": "Oslo"}',
        ),
    ]
    schemas = [{"type": "object", "properties": keys, "additionalProperties": False} for _, keys, _ in cases]
    responses = [smol.chat(case[0], schema=schema, max_tokens=40) for case, schema in zip(cases, schemas, strict=True)]
    assert [response.text for response in responses] == [expected for *_, expected in cases]


@pytest.mark.slow
def test_nothing_of_the_tool_instructions_leaks_into_a_call(smol):
    person = tool("record_person", {"name": {"type": "string"}, "age": {"type": "integer"}}, required=["name", "age"])
    response = smol.chat("Bob is 31", tools=[person], tool_choice="required", parallel_tool_calls=False)
    assert calls(response) == [("record_person", {"name": "Bob", "age": 31})]


@pytest.mark.parametrize(
    ("prompt", "field", "value"),
    [
        ("The meeting is on 14 March 2027.", {"date": {"type": "string", "format": "date"}}, "2027-03-14"),
        ("The train leaves at 7:45 in the morning.", {"time": {"type": "string", "pattern": r"^\d\d:\d\d$"}}, "07:45"),
        ("The player is 150 years old.", {"age": {"type": "integer", "maximum": 120}}, None),
    ],
    ids=["date", "time", "bound"],
)
def test_a_schema_does_not_turn_a_right_answer_into_a_wrong_one(smol_folder, prompt, field, value):
    schema = {"type": "object", "properties": field, "required": list(field)}
    with mlx_engine.load(smol_folder) as engine:
        response = engine.chat(f"Extract as JSON: {prompt}", schema=schema, temperature=0)
        with pytest.raises(mlx_engine.GrammarError, match="150 for") if value is None else contextlib.nullcontext():
            assert response.parsed == dict.fromkeys(field, value)
