"""transformers saves each model here and mlx-lm converts it, so configs and weight names are the real ones."""

import json

import pytest
from mlx_lm.convert import convert

from mlx_engine.bench.synthetic import write_byte_tokenizer
from tests import tiny
from tests.stepping import run_every_way
from tests.transformers_models import logprobs, save

pytest.importorskip("torch", reason="The comparison with transformers needs torch.")
pytestmark = pytest.mark.usefixtures("small_blocks")

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {
    **tiny.FAMILIES,
    "gemma3": {**tiny.FAMILIES["gemma3"], "vision_config": {**_VISION, "image_size": 32, "patch_size": 2}},
    **{
        family: {**tiny.FAMILIES[family], "vision_config": {"depth": 1, "hidden_size": 16, "out_hidden_size": 64}}
        for family in ("qwen3_5", "qwen3_5_moe")
    },
    "qwen3_5_text": tiny.FAMILIES["qwen3_5"]["text_config"],
    "mistral3": {**tiny.FAMILIES["mistral3"], "vision_config": _VISION, "tie_word_embeddings": False},
    "mistral3_small": {"model_type": "mistral3", "text_config": tiny.FAMILIES["mistral"], "vision_config": _VISION},
    "qwen2_window": {
        **tiny.FAMILIES["qwen2"],
        "use_sliding_window": True,
        "sliding_window": tiny.WINDOW,
        "max_window_layers": 1,
    },
    "qwen3_yarn": {**tiny.FAMILIES["qwen3"], "rope_scaling": _YARN},
    "llama_dynamic": {**tiny.FAMILIES["llama"], "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
}


@pytest.mark.parametrize("case", CASES)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    model = save(tmp_path, CASES[case])
    for prompt, response in run_every_way(tmp_path):
        tiny.assert_logprobs_match(response, logprobs(model, prompt, response.token_ids), 2e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_equal_those_of_mlx_lm_on_its_own_four_bit_conversion(tmp_path, family):
    save(tmp_path / "saved", CASES[family], save_original_format=family != "qwen3_5_moe")  # as Qwen publishes it
    # mlx-lm cannot read rope and windows as transformers 5 writes them.
    (tmp_path / "saved/config.json").write_text(json.dumps(tiny.FAMILIES[family]))
    convert(str(tmp_path / "saved"), str(tmp_path / "converted"), quantize=True, q_bits=4, q_group_size=32)
    write_byte_tokenizer(tmp_path / "converted", tiny.VOCAB)
    reference = tiny.Reference(tmp_path / "converted")
    for prompt, response in run_every_way(tmp_path / "converted"):
        tiny.assert_logprobs_match(response, reference.logprobs(prompt, response.token_ids), 2e-3)
