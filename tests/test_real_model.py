import mlx.core as mx
import pytest
from mlx_lm.convert import convert
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

import mlx_engine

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


def test_four_bit_ids_equal_mlx_lms(smol_folder, tmp_path):
    convert(str(smol_folder), str(tmp_path / "4-bit"), quantize=True, q_bits=4)
    assert_greedy_ids_equal_mlx_lms(tmp_path / "4-bit", ["Once upon a time"], 12)


def test_a_chat_answers_stops_and_honours_a_stop_string(smol_folder):
    with mlx_engine.load(smol_folder, dtype="float32") as engine:
        whole, cut = (engine.chat("What is the capital of France?", stop=stop) for stop in (None, "ari"))
        assert (whole.text, whole.finish_reason) == ("The capital of France is Paris.", "stop")
        assert cut.text == "The capital of France is P"
