"""Tiny random models that see, and pictures for them."""

import json

import numpy as np
from PIL import Image

from mlx_engine.bench.synthetic import write_byte_tokenizer
from tests import tiny
from tests.transformers_models import save
from tests.vocabularies import added

BOI, EOI, IMAGE = 317, 318, 319
_SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
_IDS = {"boi_token_id": BOI, "eoi_token_id": EOI, "image_token_id": IMAGE}
_GEMMA4 = {**_SIGLIP, "patch_size": 2, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
_BOTH_WAYS = {**tiny.FAMILIES["gemma4_moe"], "use_bidirectional_attention": "vision"}
_UNIFIED = {key: value for key, value in _BOTH_WAYS.items() if "moe" not in key and "expert" not in key}
CONFIGS = {
    "gemma3": {
        **tiny.FAMILIES["gemma3"],
        **{key.replace("_id", "_index"): value for key, value in _IDS.items()},
        **{"vision_config": _SIGLIP, "mm_tokens_per_image": 16},
    },
    "gemma4": {**tiny.FAMILIES["gemma4"], **_IDS, "vision_config": {**_GEMMA4, "use_clipped_linears": True}},
    "gemma4_both_ways": {
        "model_type": "gemma4",
        **_IDS,
        "text_config": _BOTH_WAYS,
        "vision_config": {**_GEMMA4, "standardize": True},
    },
    "gemma4_unified": {
        **{"model_type": "gemma4_unified", **_IDS, "text_config": {**_UNIFIED, "model_type": "gemma4_unified_text"}},
        "vision_config": {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
    },
}


def write(folder, name, head_dim=16, **saving):
    """Gives transformers' model."""
    model = save(
        folder, CONFIGS[name] | {"text_config": CONFIGS[name]["text_config"] | {"head_dim": head_dim}}, **saving
    )
    write_byte_tokenizer(folder, BOI)
    markers = [added(token, BOI + n, True) for n, token in enumerate(["<start_of_image>", "<end_of_image>", "<image>"])]
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    tiny.edit_json(folder / "tokenizer.json", added_tokens=tokens + markers)
    tiny.edit_json(folder / "processor_config.json", image_processor={"patch_size": 2, "max_soft_tokens": 70})
    return model


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def part(image):
    return {"type": "image", "image": image}
