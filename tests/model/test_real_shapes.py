"""Real models' widths, head sizes and vocabularies, with a few layers of random 4-bit weights."""

import json
import shutil

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten

import mlx_engine
from mlx_engine.model.upstream import model_classes
from tests import tiny

pytestmark = pytest.mark.slow
_ROPE = {"factor": 32.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, "original_max_position_embeddings": 8192}
_GEMMA3 = {"model_type": "gemma3_text", "num_hidden_layers": 2, "sliding_window_pattern": 2}
# The tokenizer, then the config. Multimodal configs leave out whatever has its default value.
SHAPES = {
    "llama-3.2-3b": (
        "llama3",
        {
            **{"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 3072, "intermediate_size": 8192},
            **{"num_attention_heads": 24, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128_256},
            **{"rms_norm_eps": 1e-5, "max_position_embeddings": 131_072, "tie_word_embeddings": True},
            **{"rope_theta": 500_000.0, "rope_scaling": {**_ROPE, "rope_type": "llama3"}},
        },
    ),
    "gemma-3-1b": (
        "gemma3",
        {
            **{**_GEMMA3, "hidden_size": 1152, "intermediate_size": 6912, "vocab_size": 262_144},
            **{"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512},
        },
    ),
    "gemma-3-4b": (
        "gemma3",
        {
            "model_type": "gemma3",
            "text_config": {
                **{**_GEMMA3, "hidden_size": 2560, "intermediate_size": 10_240, "sliding_window": 1024},
                "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            },
        },
    ),
    "gemma-4-e2b": (
        "gemma3",  # Gemma 4's own has the same size
        {
            "model_type": "gemma4",
            "text_config": {
                **{"model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "vocab_size": 262_144},
                **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
                **{"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512},
                **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
            },
        },
    ),
}


def write_four_bit_model(folder, config):
    """Draws the packed words directly: quantising a full-width embedding would take gigabytes."""
    model_class, args_class = model_classes(config)
    model = model_class(args_class.from_dict(json.loads(json.dumps(config))))
    nn.quantize(model, 64, 4)
    weights = {}
    for index, (name, weight) in enumerate(tree_flatten(model.parameters())):
        if weight.dtype == mx.uint32:
            weights[name] = mx.random.randint(0, 2**31 - 1, weight.shape, key=mx.random.key(index)).astype(mx.uint32)
        else:
            weights[name] = mx.full(weight.shape, {"scales": 0.004, "biases": -0.028}.get(name.rpartition(".")[2], 1.0))
    tied = {name: weight for name, weight in weights.items() if "lm_head" not in name}
    mx.save_safetensors(str(folder / "model.safetensors"), tied)
    (folder / "config.json").write_text(json.dumps({**config, "quantization": {"bits": 4, "group_size": 64}}))


@pytest.mark.parametrize("name", SHAPES)
def test_a_real_shape_chats_as_an_uncached_pass_does(real_tokenizer_folder, tmp_path, name):
    tokenizer, config = SHAPES[name]
    write_four_bit_model(tmp_path, config)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_tokenizer_folder(tokenizer) / file, tmp_path)
    with mlx_engine.load(tmp_path) as engine:
        response = engine.chat("Hi", grammar=mlx_engine.Grammar.regex("[a-z]{40}"), max_tokens=2, logprobs=2)
        prompt, reply = engine.tokenizer.encode_chat("Hi"), response.token_ids
        assert len(reply) == 2
    tiny.assert_logprobs_match(response, tiny.Reference(tmp_path).logprobs(prompt, reply[:1]), 0.02)
