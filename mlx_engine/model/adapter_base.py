"""Whether the model that an adapter was trained on is the one that is loaded. A quantised copy counts as the same."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from mlx_engine import hub
from mlx_engine.errors import ModelLoadError
from mlx_engine.hub import ModelFiles

Floats = NDArray[np.float32]
FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
IN_A_LAYER = r"(?:(?:base_model|model|language_model|text_model)\.)*layers\.([0-9]+\.[\w.]+)"
_PACKAGING = re.compile(r"[0-9]bits?|bf16|fp?(16|32)|mx?fp[48]|q[0-9]|mlx|qat|dwq|bnb|unsloth|unquantized|meta|hf|0")
_ROUNDING = 2**-8  # of a value, in bfloat16


class _Row(NamedTuple):
    values: Floats
    error: Floats | float = 0  # the most by which quantisation may have moved each


def check_base(adapter: str, declared: str, base: ModelFiles) -> None:
    """A Hub id names its weights. A folder's name may say anything, so its weights are compared where that can be."""
    is_same, is_on_hub = None, _is_on_hub(declared)
    if not (is_on_hub and _is_on_hub(base.name)):
        original = hub.cached(declared) if is_on_hub else ModelFiles(declared, Path(os.path.expanduser(declared)))  # noqa: PTH111
        is_same = _have_same_weights(original, base) if original else None
    if is_same is False or (is_same is None and _words(declared) != _words(base.name)):
        raise ModelLoadError(
            f"{adapter} was trained on {declared}, and {base.name} has "
            f"{'another name' if is_same is None else 'other weights'}. Load that model or, if you know that this one "
            f"suits the adapter, name it in the adapter's {hub.ADAPTER_CONFIG}."
        )


def as_floats(data: bytes, dtype: str) -> Floats:
    """`dtype` is one of FLOAT_TYPES. NumPy has no bfloat16, which is the upper half of a float32."""
    values = np.frombuffer(data, FLOAT_TYPES[dtype])
    return (values.astype(np.uint32) << 16).view(np.float32) if dtype == "BF16" else values.astype(np.float32)


def _is_on_hub(model: str) -> bool:
    return hub.is_hub_id(model) and not os.path.exists(model)  # noqa: PTH110


def _words(model: str) -> list[str]:
    """Of its name, less those that say how it is stored."""
    in_cache = re.search(r"models--[^/]+?--([^/]+)", path := os.path.abspath(model))  # noqa: PTH100
    parts = re.split("[-_]", (in_cache[1] if in_cache else Path(path).name).lower())
    return [part for part in parts if not _PACKAGING.fullmatch(part)]


def _have_same_weights(first: ModelFiles, second: ModelFiles) -> bool | None:
    """None if they have no tensor that can be compared."""
    ours, theirs = _first_rows(first), _first_rows(second)
    common = ours.keys() & theirs.keys()
    return all(_are_alike(ours[name], theirs[name]) for name in common) if common else None


def _are_alike(first: _Row, second: _Row) -> bool:
    if first.values.shape != second.values.shape:
        return False
    slack = first.error + second.error + _ROUNDING * np.maximum(abs(first.values), abs(second.values)) + 1e-7
    # A conversion of Qwen 3.5 adds 1 to its norms.
    return any((abs(first.values - second.values + shift) <= slack).all() for shift in (0, 1, -1))


def _first_rows(files: ModelFiles) -> dict[str, _Row]:
    """Each norm of each layer, and the first row of each projection. That is a few megabytes, whatever the model."""
    stored: dict[str, tuple[bytes, str]] = {}
    try:
        for path in files.weight_paths:
            stored |= _read_first_rows(path)
        config = files.read_json("config.json", optional=True)
        names = (name.removesuffix(".weight") for name in stored if name.endswith(".weight"))
        return {name: row for name in names if (row := _decoded(name, stored, config))}
    except (OSError, ValueError, KeyError, SafetensorError, ModelLoadError):
        return {}  # the original may be half downloaded


def _read_first_rows(path: Path) -> dict[str, tuple[bytes, str]]:
    """Read by hand, since safetensors gives NumPy no bfloat16."""
    rows = {}
    with safe_open(path, "numpy"), path.open("rb") as file:  # the first checks that the file is whole
        header_size = int.from_bytes(file.read(8), "little")
        for name, tensor in json.loads(file.read(header_size)).items():
            if (found := re.fullmatch(IN_A_LAYER, name)) and len(shape := tensor["shape"]) in (1, 2) and all(shape):
                start, end = tensor["data_offsets"]
                file.seek(8 + header_size + start)
                rows[found[1]] = file.read((end - start) // math.prod(shape[:-1])), tensor["dtype"]
    return rows


def _decoded(name: str, stored: dict[str, tuple[bytes, str]], config: dict[str, Any]) -> _Row | None:
    """None for a format other than floats and MLX's affine quantisation."""
    data, dtype = stored[f"{name}.weight"]
    if dtype in FLOAT_TYPES:
        return _Row(as_floats(data, dtype))
    if dtype != "U32" or f"{name}.biases" not in stored:
        return None
    scales, biases = (as_floats(*stored[f"{name}.{part}"])[:, None] for part in ("scales", "biases"))
    common = config.get("quantization") or {}
    own = next((each for path, each in common.items() if path.endswith(f"layers.{name}")), common)
    if not (isinstance(own, dict) and (bits := own.get("bits"))):
        return None
    digits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").reshape(len(scales), -1, bits)
    values = (digits @ 2.0 ** np.arange(bits)) * scales + biases
    return _Row(values.astype(np.float32).ravel(), np.broadcast_to(2 * abs(scales), values.shape).ravel())
