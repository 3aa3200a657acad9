"""How large a model is and whether it fits, worked out from its config alone."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from mlx_engine.device import Device
from mlx_engine.model.checkpoint import Checkpoint
from mlx_engine.model.kv import buffer_shapes, layout_of
from mlx_engine.model.loading import skeleton, weight_bytes


@dataclass(frozen=True)
class Footprint:
    parameters: int
    quantization: str
    weight_bytes: int
    kv_bytes_per_token: int
    kv_bytes_per_token_past_window: int
    fits: bool
    context_that_fits: int


def measure(checkpoint: Checkpoint, device: Device) -> Footprint:
    architecture, config = checkpoint.architecture, checkpoint.architecture.raw
    is_tied = architecture.text.get("tie_word_embeddings", "gemma" in architecture.family)
    model = skeleton(checkpoint, checkpoint.has_head if checkpoint.files.has_weights else not is_tied)
    parameters = sum(weight.size for _, weight in tree_flatten(model.parameters()))
    stored_dtype = str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    dtype = getattr(mx, device.default_dtype or stored_dtype, mx.bfloat16)
    model.set_dtype(dtype)
    quantization = _quantize_as_stored(model, config) or stored_dtype
    if checkpoint.llama2c and checkpoint.llama2c.version == 2:
        quantization = "8-bit, loaded as float32"
    layout = layout_of(buffer_shapes(model.layers, architecture), dtype, architecture.window)
    size = weight_bytes(model)
    longest = layout.longest(device.room_for_kv(size), architecture.context_length)
    return Footprint(
        parameters, quantization, size, layout.full_bytes + layout.window_bytes, layout.full_bytes, longest > 0, longest
    )


def _quantize_as_stored(model: Any, config: dict[str, Any]) -> str | None:
    stored = config.get("quantization") or config.get("quantization_config")
    if not isinstance(stored, dict) or "bits" not in stored:
        return None
    common = {"bits": stored["bits"], "group_size": stored.get("group_size", 64), "mode": stored.get("mode", "affine")}

    def choose(path: str, module: Any) -> Any:
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % common["group_size"]:
            return False
        own = stored.get(path, stored.get(f"language_model.{path}", True))
        return common if own is True else own

    nn.quantize(model, class_predicate=choose)
    kinds = Counter(
        f"{m.bits}-bit" + f" {m.mode}" * (m.mode != "affine") for m in model.modules() if hasattr(m, "bits")
    )
    return " and ".join(kind for kind, _ in kinds.most_common())
