import gc
import json

import mlx.core as mx
import pytest

import mlx_engine
from mlx_engine import Grammar, ModelLoadError
from mlx_engine.grammar import helper
from tests import tiny
from tests.scripted import script
from tests.stepping import load_stepped, run_to_idle


@pytest.mark.parametrize(
    ("family", "is_borrowed", "lacks"),
    [
        ("llama", False, ()),
        ("qwen3_moe", False, ("ranks",)),
        ("qwen3_5", False, ("drafts", "ranks")),
        ("lfm2", True, ("a shared pass", "drafts", "ranks")),
    ],
)
def test_the_model_and_inspect_say_how_it_runs(checkpoint, cli, family, is_borrowed, lacks):
    with mlx_engine.load(checkpoint(family)) as engine:
        assert (engine.model.is_borrowed, engine.model.lacks) == (is_borrowed, lacks)
        report = json.loads(cli("inspect", "-m", checkpoint(family), "--json").stdout)
        assert (report["borrowed"], report["lacks"]) == (is_borrowed, list(lacks))
        assert report["weight_bytes"] == engine.stats().weight_bytes
    assert ("mlx-lm's own model" in cli("inspect", "-m", checkpoint(family)).stdout) == is_borrowed


@pytest.mark.parametrize(("main", "draft"), [("granite", "llama"), ("llama", "granite"), ("qwen3_5", "llama")])
def test_a_draft_model_is_refused_at_load(checkpoint, main, draft):
    with pytest.raises(ModelLoadError, match="Leave draft_model out"):
        mlx_engine.load(checkpoint(main), draft_model=checkpoint(draft))


@pytest.mark.parametrize("family", ["qwen3_5", "mamba"])
def test_state_that_cannot_rewind_survives_slow_masks_and_tokens_taken_back(checkpoint, monkeypatch, family):
    options = {"grammar": Grammar.regex("[a-f]{30}"), "logprobs": 2}
    with mlx_engine.load(checkpoint(family)) as engine:
        expected = engine.complete([5, 6, 7], **options).token_ids
        with monkeypatch.context() as patch:
            patch.setattr(helper, "PATIENCE_SECONDS", 0)
            assert engine.complete([5, 6, 7], **options).token_ids == expected
        assert engine.stats().preemptions <= 1
        script(monkeypatch, engine, "2.5e3")
        response = engine.complete([5, 6, 7], schema={"type": "integer"}, logprobs=2)
        assert response.parsed == 2500


@pytest.mark.parametrize("family", ["mamba", "lfm2", "gpt_oss", "llama4", "qwen3_5"])
@pytest.mark.slow
def test_snapshots_hold_no_more_memory_than_is_counted(checkpoint, family):
    engine, worker = load_stepped(checkpoint(family))
    gc.collect()
    before = mx.get_active_memory()
    for seed in range(3):
        response = engine.complete(tiny.random_ids(200, seed), max_tokens=1)
        run_to_idle(worker)
    mx.synchronize()
    assert response.done
    assert mx.get_active_memory() - before <= 1.2 * engine.stats().kv_cached_bytes


@pytest.mark.real_model
def test_gpt_2_gives_the_greedy_ids_of_transformers(real_folder):
    torch = pytest.importorskip("torch", reason="The comparison with transformers needs torch.")
    from transformers import AutoModelForCausalLM

    with mlx_engine.load(folder := real_folder("openai-community/gpt2"), dtype="float32") as engine:
        prompts = [engine.tokenizer.encode(text) for text in ("The capital of France is", "def add(a, b):\n")]
        responses = [engine.complete(prompt, max_tokens=12, temperature=0) for prompt in prompts]
        model = AutoModelForCausalLM.from_pretrained(folder)
        for prompt, response in zip(prompts, responses, strict=True):
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
            assert response.token_ids == expected[0, len(prompt) :].tolist()
