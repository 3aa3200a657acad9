"""Rewrites of mlx-lm's modules that do the same arithmetic in fewer kernels."""

from typing import Any

import mlx.core as mx
from mlx import nn

from mlx_engine.model.upstream import geglu


def fuse(linears: list[Any]) -> list[Any]:
    """Projections of one input as a single one, where they are stored alike. Takes over the first."""

    def storage(linear: Any) -> tuple[Any, ...]:
        return type(linear), sorted(linear), *(getattr(linear, key, None) for key in ("bits", "group_size", "mode"))

    first = linears[0]
    if type(first) not in (nn.Linear, nn.QuantizedLinear) or any(storage(other) != storage(first) for other in linears):
        return linears
    for name, value in list(first.items()):
        if isinstance(value, mx.array):
            first[name] = mx.concatenate([linear[name] for linear in linears])
    mx.eval(first.parameters())
    return [first]


def fold_norm_offsets(body: Any) -> None:
    """Gemma 1 to 3 scale by 1 + weight. Adding once saves up to six kernels a layer in every pass."""
    for module in body.modules():
        for name, child in list(module.items()):
            if type(child).__name__ == "RMSNorm":
                module[name] = nn.RMSNorm(child.weight.size, child.eps)
                module[name].weight = 1 + child.weight
    mx.eval(body.parameters())


class GegluMLP:
    """The tanh GELU and its product in one kernel. It also corrects Gemma 1, which mlx-lm gives the exact GELU."""

    def __init__(self, inner: Any) -> None:
        self._gate, self._up, self._down = inner.gate_proj, inner.up_proj, inner.down_proj

    def __call__(self, x: mx.array) -> Any:
        return self._down(geglu(self._gate(x), self._up(x)))
