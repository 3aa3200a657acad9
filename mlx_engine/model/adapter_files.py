"""Reads a LoRA adapter as mlx_lm.lora or PEFT saves it. Whatever would not be applied is refused."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors
from numpy.typing import NDArray

from mlx_engine.errors import ModelLoadError
from mlx_engine.hub import ModelFiles, is_hub_id
from mlx_engine.settings import Source

Matrix = NDArray[np.float32]
_CONFIG, _MLX_LM, _PEFT = "adapter_config.json", "adapters.safetensors", "adapter_model.safetensors"
_TENSOR = re.compile(
    r"(?:(?:base_model|model|language_model|text_model)\.)*layers\.([0-9]+\.[\w.]+)\.lora_(a|b|A\.weight|B\.weight)"
)
# PEFT's settings that are applied, or that matter only in training. Any other must be off.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "r"),
    *("inference_mode", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_alpha"),
    *("lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "megatron_core", "qalora_group_size"),
    *("eva_config", "ensure_weight_tying"),
}
_HARMLESS = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}  # others change the base
_PACKAGING = re.compile(r"[0-9]bits?|bf16|fp?(16|32)|mx?fp[48]|q[0-9]|mlx|qat|dwq|bnb|unsloth|unquantized|meta|hf|0")


class Pair(NamedTuple):
    down: Matrix  # [inputs, rank]
    up: Matrix  # [rank, outputs], with the scale in it


@dataclass(frozen=True)
class AdapterFile:
    name: str
    digest: bytes
    pairs: dict[str, Pair]  # by a layer's number and a path in it, such as "3.mlp.up_proj"

    @classmethod
    def read(cls, source: Source, base: str, layers: int) -> Self:
        files = ModelFiles.locate(source, needs=_CONFIG)
        files.fetch([_MLX_LM, _PEFT])
        if files.file or not (files.folder / _CONFIG).exists():
            raise ModelLoadError(f"{files.name} is not an adapter's folder. Give the one that holds {_CONFIG}.")
        config = files.read_json(_CONFIG)
        is_peft = "peft_type" in config
        if not (path := files.folder / (_PEFT if is_peft else _MLX_LM)).exists():
            raise ModelLoadError(f"{files.name} has no {path.name}. Save the adapter as safetensors.")
        _check_base(files.name, str(config.get("base_model_name_or_path" if is_peft else "model")), base)
        try:
            scale = _peft_scale(files.name, config) if is_peft else _mlx_lm_scale(files.name, config)
            pairs = _pairs(files.name, dict(safetensors.deserialize(data := path.read_bytes())), is_peft, scale)
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError, re.error) as error:
            raise files.damaged(
                path.name if isinstance(error, safetensors.SafetensorError) else _CONFIG, error
            ) from error
        if not is_peft and (last := max(int(key.partition(".")[0]) for key in pairs)) != layers - 1:
            raise ModelLoadError(f"{files.name} is for a model of {last + 1} layers, and {base} has {layers}.")
        return cls(files.name, hashlib.sha256(json.dumps(config).encode() + data).digest(), pairs)


def _check_base(name: str, declared: str, base: str) -> None:
    """Only Hub ids can be compared. A quantised copy counts as its original."""

    def words(model: str) -> list[str] | None:
        cached = re.search(r"models--[^/]+?--([^/]+)", model)
        if not (cached or (is_hub_id(model) and not os.path.exists(model))):  # noqa: PTH110
            return None
        parts = re.split("[-_]", (cached[1] if cached else model.partition("/")[2]).lower())
        return [part for part in parts if not _PACKAGING.fullmatch(part)]

    if None not in (both := [words(declared), words(base)]) and both[0] != both[1]:
        raise ModelLoadError(
            f"{name} was trained on {declared}, not on {base}. Load that model or, if they have the same weights, "
            f"correct the name in the adapter's {_CONFIG}."
        )


def _mlx_lm_scale(name: str, config: dict[str, Any]) -> Callable[[str, int], float]:
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise _unapplied(name, f"is of the kind {kind!r}")
    scale = float(config["lora_parameters"]["scale"])
    return lambda path, rank: scale


def _peft_scale(name: str, config: dict[str, Any]) -> Callable[[str, int], float]:
    if config["peft_type"] != "LORA":
        raise _unapplied(name, f"is of the kind {config['peft_type']!r}")
    for key, value in config.items():
        if value and key not in _UNDERSTOOD and value not in _HARMLESS.get(key, ()):
            raise _unapplied(name, f"sets {key}")

    def scale(path: str, rank: int) -> float:
        own = (
            alpha for key, alpha in (config.get("alpha_pattern") or {}).items() if re.match(rf"(.*\.)?({key})$", path)
        )
        return float(next(own, config["lora_alpha"]) / (rank**0.5 if config.get("use_rslora") else rank))

    return scale


def _pairs(name: str, tensors: dict[str, Any], is_peft: bool, scale: Callable[[str, int], float]) -> dict[str, Pair]:
    halves: dict[tuple[str, str], dict[str, Matrix]] = {}
    for key, tensor in sorted(tensors.items()):
        if not (found := _TENSOR.fullmatch(key)) or len(tensor["shape"]) != 2:
            raise _unapplied(name, f"has the tensor {key}")
        path = key[: found.end(1)].removeprefix("base_model.model.")
        halves.setdefault((found[1], path), {})[found[2][0].lower()] = (
            _matrix(name, tensor).T if is_peft else _matrix(name, tensor)
        )
    is_whole = all(len(pair) == 2 and 0 < pair["a"].shape[1] == len(pair["b"]) for pair in halves.values())
    if not (halves and is_whole and len({key for key, _ in halves}) == len(halves)):
        raise ModelLoadError(f"The tensors of {name} do not form pairs. Download or save it again.")
    return {key: Pair(pair["a"], pair["b"] * scale(path, len(pair["b"]))) for (key, path), pair in halves.items()}


def _matrix(name: str, tensor: dict[str, Any]) -> Matrix:
    if (dtype := {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}.get(tensor["dtype"])) is None:
        raise _unapplied(name, f"is stored as {tensor['dtype']}")
    values = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    # NumPy has no bfloat16, which is the upper half of a float32.
    matrix = (values.astype(np.uint32) << 16).view(np.float32) if dtype == "<u2" else values.astype(np.float32)
    if not np.isfinite(matrix).all():
        raise ModelLoadError(f"{name} holds NaN or infinite weights. Train it again, with a lower learning rate.")
    return matrix


def _unapplied(name: str, what: str) -> ModelLoadError:
    return ModelLoadError(
        f"The adapter {name} {what}, and only plain LoRA on a layer's projections is applied here. Fuse it into the "
        "model, with mlx_lm.fuse or PEFT's merge_and_unload."
    )
