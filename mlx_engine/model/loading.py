"""Builds a network from its files: quantised and cast as asked, and sized before any weight is read."""

from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from mlx_engine.device import Device
from mlx_engine.errors import ModelLoadError, one_line
from mlx_engine.files import ModelFiles
from mlx_engine.model.config import Architecture
from mlx_engine.model.upstream import load_model
from mlx_engine.sizes import format_size

_READ_AT_ONCE = 64 * 10**6


@dataclass(frozen=True)
class Checkpoint:
    """Weights that are on disk and whole."""

    files: ModelFiles
    architecture: Architecture
    has_head: bool

    @classmethod
    def fetch(cls, files: ModelFiles, architecture: Architecture) -> Self:
        return cls(files, architecture, any(name.endswith("lm_head.weight") for name in files.weights()))


@dataclass(frozen=True)
class Network:
    model: Any  # mlx-lm's text model
    weight_bytes: int
    dtype: mx.Dtype


def load_network(
    checkpoint: Checkpoint, device: Device, quantize: int | None, dtype: str | None, bytes_in_use: int = 0
) -> Network:
    files, architecture = checkpoint.files, checkpoint.architecture
    try:
        model, _ = load_model(files.folder, lazy=True, model_config=architecture.for_mlx_lm(checkpoint.has_head))
    except Exception as error:  # mlx-lm has no error types of its own
        raise ModelLoadError(
            f"{files.name} cannot be loaded as {architecture.family} ({one_line(error)}). Check that "
            "config.json belongs to these weights, and that they are full-precision or MLX-quantised."
        ) from error
    model = getattr(model, "language_model", model)
    if quantize is not None:
        _quantize(files.name, model, quantize)
    dtype = dtype or device.default_dtype
    # One dtype throughout: a stray float32 norm would silently widen every later activation and the KV.
    model.set_dtype(getattr(mx, dtype) if dtype else _stored_dtype(model), _is_activation_dtype)
    weights = [weight for _, weight in tree_flatten(model.parameters())]
    weight_bytes = sum(weight.nbytes for weight in weights)
    if device.room_for_kv(bytes_in_use + weight_bytes) <= 0:
        raise ModelLoadError(
            f"{files.name} needs {format_size(weight_bytes)} for its weights, and this machine has room for "
            f"{format_size(device.room_for_kv(bytes_in_use))}. Choose a smaller model or fewer bits (quantize=4)."
        )
    _read(weights)
    return Network(model, weight_bytes, model.model.norm.weight.dtype)


def _is_activation_dtype(dtype: mx.Dtype) -> bool:
    return bool(mx.issubdtype(dtype, mx.floating))


def _stored_dtype(model: Any) -> mx.Dtype:
    floats = [weight for _, weight in tree_flatten(model.parameters()) if _is_activation_dtype(weight.dtype)]
    dtype: mx.Dtype = max(floats, key=lambda weight: weight.size).dtype
    return dtype


def _quantize(name: str, model: Any, bits: int) -> None:
    def widths() -> set[int]:
        return {module.bits for module in model.modules() if hasattr(module, "bits")}

    if stored := widths():
        if bits not in stored:
            raise ModelLoadError(
                f"{name} is already quantised to {min(stored)} bits, so it cannot be quantised to {bits}. "
                "Leave out quantize, or start from the full-precision model."
            )
        return
    preferred = getattr(model, "quant_predicate", lambda path, module: True)  # Gemma 4's router keeps 8 bits

    def choose(path: str, module: Any) -> bool | dict[str, int]:
        if not hasattr(module, "to_quantized") or module.weight.shape[-1] % 32:
            return False
        special = preferred(path, module)
        group_size = 32 if module.weight.shape[-1] % 64 else 64
        return {"bits": special["bits"] if isinstance(special, dict) else bits, "group_size": group_size}

    nn.quantize(model, class_predicate=choose)
    if not widths():
        raise ModelLoadError(f"No layer of {name} has a width that divides by 32. Leave out quantize.")


def _read(weights: list[mx.array]) -> None:
    """A few at a time, so that the originals of cast or quantised weights are never all in memory."""
    batch: list[mx.array] = []
    for weight in weights:
        batch.append(weight)
        if sum(held.nbytes for held in batch) > _READ_AT_ONCE:
            mx.eval(batch)
            batch = []
    mx.eval(batch)
    mx.clear_cache()
