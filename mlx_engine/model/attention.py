"""Attention for a pass that packs several sequences into one row, each over its own KV."""

from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_engine.model.config import LayerSpec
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
        self._q_proj, self._o_proj = inner.q_proj, inner.o_proj
        self._k_proj, self._v_proj = inner.get("k_proj"), inner.get("v_proj")
        self._q_norm, self._k_norm, self._v_norm = (inner.get(f"{part}_norm") for part in "qkv")
        self._scale = inner.scale
        self._window, self._source = spec.window, spec.kv_source
        self._rope, self._head_size, self._softcap = rope, head_size, softcap

    def __call__(self, x: mx.array, mask: None, pack: Pack, **gemma4: Any) -> Any:
        views = pack.views[self._window]
        layer = self._source
        queries = self._heads(self._q_proj(x), pack, self._q_norm, rotate=True)
        if self._k_proj is not None:
            raw_keys = self._k_proj(x)
            raw_values = raw_keys if self._v_proj is None else self._v_proj(x)
            keys = self._heads(raw_keys, pack, self._k_norm, rotate=True)
            values = self._heads(raw_values, pack, self._v_norm, rotate=False)
            for view, new_keys, new_values in zip(views, keys, values, strict=True):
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

    def _heads(self, x: mx.array, pack: Pack, norm: Any, rotate: bool) -> list[mx.array]:
        """[1, tokens, heads x size] to one [1, heads, its tokens, size] for each sequence."""
        # Rope takes one offset a batch row, so in a mixed pass each token is a row.
        by_token = bool(pack.cuts) or pack.width == 1
        x = x.reshape((pack.width, -1, 1, self._head_size) if by_token else (1, pack.width, -1, self._head_size))
        if norm is not None:
            x = norm(x)
        if not by_token:
            x = x.transpose(0, 2, 1, 3)
        if rotate:
            x = self._rope(x, offset=pack.offset)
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
