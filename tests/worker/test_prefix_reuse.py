import pytest

import mlx_engine
from tests import tiny
from tests.stepping import load_stepped, run_to_idle
from tests.tiny import NO_EOS

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "gemma4_text", "qwen3_5", "lfm2"]),
]
SHORT = {"max_tokens": 20, "logit_bias": NO_EOS}
SYSTEM = {"role": "system", "content": "0123456789" * 6}


@pytest.fixture
def engines(checkpoint, family):
    with mlx_engine.load(checkpoint(family)) as warm, mlx_engine.load(checkpoint(family), prefix_cache=False) as cold:
        yield warm, cold


def test_turn_20_computes_only_its_new_tokens(tmp_path, family):
    folder = tiny.write_checkpoint(tmp_path, family)
    digits = {"grammar": mlx_engine.Grammar.regex("[0-9]{3}")}  # text that encodes back to the same ids
    with mlx_engine.load(folder) as engine:
        messages, known = [], 0
        for _ in range(20):
            messages.append({"role": "user", "content": "?"})
            response = engine.chat(messages, **digits)
            messages.append({"role": "assistant", "content": response.text})
            assert response.usage.cached_tokens >= known - 1
            known = response.usage.prompt_tokens + 3
        assert engine.stats().kv_cached_bytes < 3 * engine._intake._layout.least_size(known)
    with mlx_engine.load(folder) as cold:
        assert cold.chat(messages[:-1], **digits).text == response.text


def test_a_reply_that_the_template_rewrites_resumes_before_the_generation_prompt(engines):
    warm, cold = engines
    first = [SYSTEM, {"role": "user", "content": "12345678901234567890"}]
    asked = warm.chat(first, **SHORT).usage.prompt_tokens
    second = [*first, {"role": "assistant", "content": "rewritten"}, {"role": "user", "content": "?"}]
    response = warm.chat(second, **SHORT)
    assert response.usage.cached_tokens >= asked - len(warm.tokenizer.encode("assistant\n")) - 1
    assert response.token_ids == cold.chat(second, **SHORT).token_ids


def test_another_conversation_reuses_the_system_prompt_and_nothing_else(engines):
    warm, cold = engines
    one, other = ([SYSTEM, {"role": "user", "content": digit * 40}] for digit in "12")
    warm.chat(one, **SHORT).wait()
    response = warm.chat(other, **SHORT)
    assert response.usage.cached_tokens == warm.tokenizer.encode_chat(other).index(*warm.tokenizer.encode("2"), 66)
    assert response.token_ids == cold.chat(other, **SHORT).token_ids


def test_the_same_prompt_and_a_prompt_plus_its_output_are_reused(engines):
    warm, cold = engines
    prompt = tiny.random_ids(30)
    reply = warm.complete(prompt, **SHORT).token_ids
    for again in (prompt, prompt + reply):
        response = warm.complete(again, **SHORT)
        assert response.usage.cached_tokens == len(again) - 1
        assert response.token_ids == cold.complete(again, **SHORT).token_ids


@pytest.mark.parametrize("chunk", [16, 512])
def test_a_prefix_shared_by_requests_queued_together_is_computed_once(checkpoint, family, chunk):
    engine, worker = load_stepped(checkpoint(family), chunk)
    prompts = [[*tiny.random_ids(100, seed=n % 2), 10 + n, *tiny.random_ids(39, seed=n)] for n in range(5)]
    responses = [engine.complete(prompt, max_tokens=3, logit_bias=NO_EOS) for prompt in prompts]
    run_to_idle(worker)
    cached = [response.usage.cached_tokens for response in responses]
    # Nobody waits for under 16 more tokens, and a snapshot's marks shift the chunks.
    assert cached == [0, 0, 100, 93 if chunk == 16 and not engine._intake._layout.rewinds else 100, 100]


def test_a_long_prompt_can_be_resumed_from_its_middle(tmp_path, family):
    document = tiny.random_ids(1300)
    with mlx_engine.load(tiny.write_checkpoint(tmp_path, family, max_position_embeddings=2048)) as engine:
        engine.complete(document, max_tokens=1).wait()
        assert engine.complete([*document[:1100], 2], max_tokens=1).usage.cached_tokens >= 1024
