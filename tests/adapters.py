"""Random LoRA adapters, as mlx-lm makes and saves them."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from tests import tiny


def write(folder, base, seed=0, rank=4, keys=None):
    """Gives mlx-lm's model with the adapter in it."""
    reference = tiny.Reference(base)
    parameters = {"rank": rank, "scale": 2.0, "dropout": 0.0, **({"keys": keys} if keys else {})}
    linear_to_lora_layers(reference.model, 2, parameters)
    mx.random.seed(seed)
    halves = {name: w for name, w in tree_flatten(reference.model.parameters()) if ".lora_" in name}
    tensors = {name: mx.random.normal(weight.shape) / 8 for name, weight in halves.items()}
    reference.model.load_weights(list(tensors.items()), strict=False)
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), tensors)
    config = {"fine_tune_type": "lora", "num_layers": 2, "lora_parameters": parameters, "model": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return reference
