import json

import mlx.core as mx
import pytest

import mlx_engine
from tests import tiny

pytestmark = pytest.mark.usefixtures("small_blocks")


def check_against_reference(folder, tolerance, reference_folder=None, **loading):
    reference = tiny.Reference(reference_folder or folder)
    prompts = [tiny.random_ids(length, seed=length) for length in (21, 1, 6)]
    options = {"max_tokens": 18, "logprobs": 3, "logit_bias": tiny.NO_EOS}
    with mlx_engine.load(folder, **loading) as engine:
        responses = [engine.complete(prompt, **options) for prompt in prompts]
        for prompt, response in zip(prompts, responses, strict=True):
            assert len(response.token_ids) == 18
            tiny.assert_logprobs_match(response, reference.logprobs(prompt, response.token_ids), tolerance)
        return engine.stats()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_float32_matches_an_uncached_pass(checkpoint, family):
    check_against_reference(checkpoint(family), 2e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_four_bits_match_an_uncached_pass(tmp_path, family):
    check_against_reference(tiny.write_checkpoint(tmp_path, family, quantization=tiny.FOUR_BITS), 2e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_bfloat16_matches_an_uncached_pass(tmp_path, family):
    # MLX's CPU back end has no 16-bit experts unless they are quantised. With every expert chosen,
    # rounding cannot change which ones run.
    every = {"top_k_experts": 4, "num_experts_per_tok": 4, "quantization": {"bits": 8, "group_size": 32}}
    experts = every if "moe" in family else {}
    check_against_reference(tiny.write_checkpoint(tmp_path, family, "bfloat16", **experts), 0.35, dtype="bfloat16")


@pytest.mark.parametrize(
    "quantization",
    [
        *({"bits": bits, "group_size": 64} for bits in (2, 3, 5, 6, 8)),
        {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        {"bits": 8, "group_size": 32, "mode": "mxfp8"},
        {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        {
            **tiny.FOUR_BITS,
            "lm_head": False,
            "model.layers.0.self_attn.v_proj": {"bits": 6, "group_size": 64},
        },
    ],
    ids=str,
)
def test_every_width_and_mode_stays_quantised(tmp_path, quantization):
    folder = tiny.write_checkpoint(tmp_path, quantization=quantization)
    stats = check_against_reference(folder, 2e-3)
    assert stats.weight_bytes == sum(w.nbytes for w in mx.load(str(folder / "model.safetensors")).values())


@pytest.mark.parametrize("head_size", [64, 128, 256])  # Metal's fused attention takes only such sizes
def test_real_head_sizes_match_past_the_window(tmp_path, head_size):
    check_against_reference(tiny.write_checkpoint(tmp_path, "gemma3_text", head_dim=head_size), 2e-3)


def test_quantising_while_loading_equals_a_quantised_checkpoint(checkpoint, tmp_path):
    stored = tiny.write_checkpoint(tmp_path, quantization={"bits": 4, "group_size": 64})
    check_against_reference(checkpoint(), 2e-3, stored, quantize=4)


def test_a_mixture_of_experts_can_be_quantised_while_loading(checkpoint):
    with mlx_engine.load(checkpoint("gemma4_moe"), quantize=4) as engine:
        assert len(engine.complete([5, 6], max_tokens=4, logit_bias=tiny.NO_EOS).token_ids) == 4
        assert engine.stats().weight_bytes < (checkpoint("gemma4_moe") / "model.safetensors").stat().st_size / 3


def test_rope_parameters_as_transformers_5_writes_them(checkpoint, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "llama3")
    config = json.loads((folder / "config.json").read_text())
    modern = {**config["rope_scaling"], "rope_theta": config["rope_theta"]}
    tiny.edit_json(folder / "config.json", rope_theta=..., rope_scaling=..., rope_parameters=modern)
    check_against_reference(folder, 2e-3, checkpoint("llama3"))


def test_a_private_sliding_window_pattern_is_read(checkpoint, tmp_path):
    folder = tiny.write_checkpoint(tmp_path, "gemma3_text")
    tiny.edit_json(folder / "config.json", sliding_window_pattern=..., _sliding_window_pattern=2)
    check_against_reference(folder, 2e-3, checkpoint("gemma3_text"))


def test_a_separate_head_is_used_when_the_config_is_silent(checkpoint, folder):
    tiny.edit_json(folder / "config.json", tie_word_embeddings=...)
    check_against_reference(folder, 2e-3, checkpoint())


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_vision_part_of_a_checkpoint_is_left_out(checkpoint, tmp_path, family):
    folder = tiny.write_checkpoint(tmp_path, family)
    tiny.edit_weights(folder, lambda weights: weights.update({"vision_tower.weight": mx.ones((999, 999))}))
    assert check_against_reference(folder, 2e-3, checkpoint(family)).weight_bytes < 999 * 999 * 4
