"""transformers builds and saves each model here, so its config and weight names are under test too."""

import copy

import pytest

import mlx_engine
from mlx_engine.bench.synthetic import write_byte_tokenizer
from tests import tiny

torch = pytest.importorskip("torch", reason="The comparison with transformers needs torch.")
transformers = pytest.importorskip("transformers")

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CASES = {
    **tiny.FAMILIES,
    "gemma3": {**tiny.FAMILIES["gemma3"], "vision_config": {**_VISION, "image_size": 32, "patch_size": 2}},
    "qwen2_window": {
        **tiny.FAMILIES["qwen2"],
        "use_sliding_window": True,
        "sliding_window": tiny.WINDOW,
        "max_window_layers": 1,
    },
    "qwen3_yarn": {**tiny.FAMILIES["qwen3"], "rope_scaling": _YARN},
    "llama_dynamic": {**tiny.FAMILIES["llama"], "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("case", CASES)
def test_logprobs_equal_those_of_transformers(tmp_path, case):
    settings = copy.deepcopy(CASES[case])
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, weight.shape[-1] ** -0.5) if weight.ndim > 1 else weight.normal_(0.7, 0.1)
    model.save_pretrained(tmp_path)
    write_byte_tokenizer(tmp_path, tiny.VOCAB)
    prompt = tiny.random_ids(21)
    with mlx_engine.load(tmp_path) as engine, torch.no_grad():
        no_eos = dict.fromkeys(engine.model.eos_ids, -100)
        response = engine.complete(prompt, max_tokens=20, logprobs=5, logit_bias=no_eos)
        logits = model(torch.tensor([prompt + response.token_ids])).logits[0, len(prompt) - 1 :]
    tiny.assert_logprobs_match(response, logits.log_softmax(-1).numpy(), 2e-3)
