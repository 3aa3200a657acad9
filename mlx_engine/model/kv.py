"""One sequence's keys and values, in time order, in buffers of the size that the scheduler planned."""

import copy
from dataclasses import dataclass
from typing import Any, Protocol, Self

import mlx.core as mx

from mlx_engine.model.config import Architecture
from mlx_engine.schedule import layout
from mlx_engine.schedule.layout import Extent

# While a buffer is copied it exists twice, so large copies are finished a few buffers at a time.
COPY_AT_ONCE = 32 * 10**6


@dataclass(frozen=True)
class BufferShape:
    heads: int
    head_size: int
    slides: bool


def head_size(attention: Any) -> int:
    return int(attention.q_proj.weight.shape[0] // attention.n_heads)


def buffer_shapes(layers: list[Any], architecture: Architecture) -> list[BufferShape]:
    """One for each of mlx-lm's layers that has keys and values of its own."""
    return [
        BufferShape(layer.self_attn.n_kv_heads, head_size(layer.self_attn), spec.window is not None)
        for index, (layer, spec) in enumerate(zip(layers, architecture.layers, strict=True))
        if spec.kv_source == index
    ]


def layout_of(shapes: list[BufferShape], dtype: mx.Dtype, window: int | None) -> layout.KVLayout:
    def position_bytes(slides: bool) -> int:
        return 2 * dtype.size * sum(shape.heads * shape.head_size for shape in shapes if shape.slides == slides)

    return layout.KVLayout(position_bytes(False), position_bytes(True), window, layout.BLOCK)


class Observer(Protocol):
    """Hears of each change, so that other ranks can repeat it."""

    def shared(self, source: "KVBuffers", twin: "KVBuffers") -> None: ...

    def resized(self, kv: "KVBuffers", extent: Extent, filled: int) -> None: ...


class KVBuffers:
    """`keys[layer]` and `values[layer]` are [1, heads, capacity, head size]."""

    def __init__(self, shapes: list[BufferShape], dtype: mx.Dtype) -> None:
        self._shapes = shapes
        self.extent = Extent()
        self.observer: Observer | None = None
        self.keys = [mx.zeros((1, shape.heads, 0, shape.head_size), dtype) for shape in shapes]
        self.values = list(self.keys)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in (*self.keys, *self.values))

    def share(self) -> Self:
        twin = copy.copy(self)
        # Assigning to a slice changes the array object itself, so the twin needs objects of its own.
        twin.keys = [copy.copy(buffer) for buffer in self.keys]
        twin.values = [copy.copy(buffer) for buffer in self.values]
        if self.observer:
            self.observer.shared(self, twin)
        return twin

    def resize(self, extent: Extent, filled: int) -> None:
        if self.observer:
            self.observer.resized(self, extent, filled)
        made: list[mx.array] = []
        made_bytes = 0
        for layer, shape in enumerate(self._shapes):
            old_start, old_capacity = _span(self.extent, shape)
            start, capacity = _span(extent, shape)
            if (start, capacity) == (old_start, old_capacity):
                continue
            for buffers in (self.keys, self.values):
                room = (1, shape.heads, capacity - (filled - start), shape.head_size)
                kept = buffers[layer][:, :, start - old_start : filled - old_start]
                # Concatenation always copies. A bare slice would keep its whole parent alive.
                buffers[layer] = mx.concatenate([kept, mx.zeros(room, kept.dtype)], axis=2)
                made.append(buffers[layer])
                made_bytes += buffers[layer].nbytes
            del kept
            if made_bytes > COPY_AT_ONCE:
                mx.eval(made)
                made, made_bytes = [], 0
        mx.async_eval(made)
        self.extent = extent


def _span(extent: Extent, shape: BufferShape) -> tuple[int, int]:
    return (extent.window_start, extent.window_capacity) if shape.slides else (0, extent.full_capacity)
