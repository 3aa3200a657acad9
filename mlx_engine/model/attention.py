"""Attention for a pass that packs several sequences into one row, each over its own KV."""

from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_engine.model.config import LayerSpec
from mlx_engine.model.fusion import fuse
from mlx_engine.model.kv import KVBuffers


class Segment(NamedTuple):
    kv: KVBuffers
    start: int
    end: int


class _View(NamedTuple):
    """Where a segment writes and reads in one kind of layer. The same for all layers of that kind."""

    kv: KVBuffers
    write: tuple[slice, ...]
    read: tuple[slice, ...]
    mask: mx.array | str | None


class Pack:
    """The sequences of one pass. It travels to each layer in place of mlx-lm's cache."""

    def __init__(self, segments: list[Segment], windows: set[int | None]) -> None:
        counts = [segment.end - segment.start for segment in segments]
        self.width = sum(counts)
        self.cuts = list(accumulate(counts[:-1]))
        self.views = {window: [_view(segment, window) for segment in segments] for window in windows}
        positions = [p for segment in segments for p in range(segment.start, segment.end)]
        self.offset = mx.array(positions if self.cuts else positions[0])

    def make_mask(self, *args: Any, **kwargs: Any) -> None:
        """Asked by mlx-lm's models. Each segment has a mask of its own instead."""


def _view(segment: Segment, window: int | None) -> _View:
    kv, start, end = segment
    base, first = (kv.extent.window_start, max(0, start - window + 1)) if window else (0, 0)
    mask: mx.array | str | None = None if end - start == 1 else "causal"
    if window and end - first > window:
        mask = _band(end - start, end - first, window)
    every = slice(None)
    write, read = slice(start - base, end - base), slice(first - base, end - base)
    return _View(kv, (every, every, write), (every, every, read), mask)


def _band(queries: int, keys: int, window: int) -> mx.array:
    """True where a query, of the last positions, may see a key."""
    query, key = mx.arange(keys - queries, keys)[:, None], mx.arange(keys)
    return (key <= query) & (key > query - window)


class PackedAttention:
    """Stands in for a layer's `self_attn`, reusing its projections and norms.

    Not an nn.Module, whose attribute look-ups are slow enough to show in a host-bound step.
    """

    def __init__(self, inner: Any, spec: LayerSpec, rope: Any, head_size: int, softcap: float | None) -> None:
        projections = [inner[name] for name in ("q_proj", "k_proj", "v_proj") if name in inner]
        self._head_counts = [projection.weight.shape[0] // head_size for projection in projections]
        self._projections = fuse(projections)
        self._o_proj = inner.o_proj
        self._norms = [inner.get(f"{part}_norm") for part in "qkv"]
        self._scale = inner.scale
        self._window, self._source = spec.window, spec.kv_source
        self._rope, self._head_size, self._softcap = rope, head_size, softcap

    def __call__(self, x: mx.array, mask: None, pack: Pack, **gemma4: Any) -> Any:
        views = pack.views[self._window]
        layer = self._source
        queries, *written = (self._by_sequence(part, pack) for part in self._project(x, pack))
        if written:
            for view, new_keys, new_values in zip(views, *written, strict=True):
                view.kv.keys[layer][view.write] = new_keys
                view.kv.values[layer][view.write] = new_values
        outputs = [
            self._attend(query, view.kv.keys[layer][view.read], view.kv.values[layer][view.read], view.mask)
            for view, query in zip(views, queries, strict=True)
        ]
        output = mx.concatenate(outputs, axis=2) if pack.cuts else outputs[0]
        if pack.width > 1:
            output = output.transpose(0, 2, 1, 3)
        output = self._o_proj(output.reshape(1, pack.width, -1))
        # Gemma 4's layers also hand on shared KV, which here stays in the buffers.
        return (output, None, None) if gemma4 else output

    def _project(self, x: mx.array, pack: Pack) -> list[mx.array]:
        """Queries, and keys and values if the layer has its own, normed and rotated. Heads are axis 1."""
        parts = [self._heads(projection(x), pack) for projection in self._projections]
        query_heads, *kv_heads = self._head_counts
        if len(parts) == 1 and len(kv_heads) == 2 and self._norms[0] is None:
            # With no norms between, one rope serves queries and keys together.
            both, values = mx.split(parts[0], [query_heads + kv_heads[0]], axis=1)
            return [*mx.split(self._rope(both, offset=pack.offset), [query_heads], axis=1), values]
        if len(parts) < len(self._head_counts):
            parts = list(mx.split(parts[0], list(accumulate(self._head_counts[:-1])), axis=1))
        if len(parts) == 2:
            parts.append(parts[1])  # Gemma 4's global layers take their values from their keys
        parts = [norm(part) if norm is not None else part for part, norm in zip(parts, self._norms, strict=False)]
        return [self._rope(part, offset=pack.offset) for part in parts[:2]] + parts[2:]

    def _heads(self, x: mx.array, pack: Pack) -> mx.array:
        # Rope takes one offset a batch row, so in a pass of several sequences each token is a row.
        if pack.cuts or pack.width == 1:
            return x.reshape(pack.width, -1, 1, self._head_size)
        return x.reshape(1, pack.width, -1, self._head_size).transpose(0, 2, 1, 3)

    def _by_sequence(self, x: mx.array, pack: Pack) -> list[mx.array]:
        """One [1, heads, its tokens, size] for each sequence."""
        return list(mx.split(x.transpose(2, 1, 0, 3), pack.cuts, axis=2)) if pack.cuts else [x]

    def _attend(self, queries: mx.array, keys: mx.array, values: mx.array, mask: Any) -> mx.array:
        if self._softcap is None:
            return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=self._scale, mask=mask)
        _, kv_heads, length, size = keys.shape
        count = queries.shape[2]
        grouped = (queries * (self._scale / self._softcap)).reshape(kv_heads, -1, count, size)
        scores = mx.tanh(grouped @ keys.transpose(1, 0, 3, 2)) * self._softcap
        if mask is not None:
            scores = mx.where(_band(count, length, length) if isinstance(mask, str) else mask, scores, -mx.inf)
        return (mx.softmax(scores, axis=-1, precise=True) @ values.transpose(1, 0, 2, 3)).reshape(queries.shape)
