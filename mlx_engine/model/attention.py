"""A layer's keys and values, as they are or quantised: how a pass writes them, and attends to them."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_engine.model.pack import View, Views, band
from mlx_engine.model.state import Buffers, Format

Product = Callable[[mx.array], mx.array]


class KVState(Buffers):
    """Keys and values in time order. They, and queries, come as [tokens, heads, 1, head size]."""

    def write(self, views: Views, keys: mx.array, values: mx.array) -> None:
        parts = self._stored(keys, values)
        for view in views.each:
            for buffers, new in zip(self.held, parts, strict=True):
                if isinstance(view.write, tuple):
                    buffers[view.buffer][view.write] = _as_grid(new, view)
                else:
                    buffers[view.buffer] = mx.put_along_axis(buffers[view.buffer], view.write, _as_grid(new, view), 2)

    def attend(self, views: Views, queries: mx.array, scale: float, cap: float | None) -> mx.array:
        """Gives [tokens, heads x head size]."""
        outputs = []
        for view in views.each:
            held = [buffers[view.buffer][view.read] for buffers in self.held]
            output = self._attention(_as_grid(queries, view), held, scale, cap, view.mask)
            output = output.transpose(0, 2, 1, 3) if view.depth > 1 else output
            outputs.append(output.reshape(view.seats * view.depth, -1))
        return views.gathered(outputs)

    def _stored(self, keys: mx.array, values: mx.array) -> Sequence[mx.array]:
        return keys, values

    def _attention(
        self, queries: mx.array, held: list[mx.array], scale: float, cap: float | None, mask: mx.array | str | None
    ) -> mx.array:
        keys, values = held
        if cap is None:
            return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)
        products = (lambda x: x @ keys[:, :, None].swapaxes(-1, -2)), (lambda x: x @ values[:, :, None])
        return _unfused(queries, keys.shape[1], *products, scale, cap, mask)


class QuantizedKVState(KVState):
    """The keys' heads and then the values', as packed bits, scales and biases.

    Keys have a few large channels, which would leave the others no precision. So keys and queries are turned by the
    same Hadamard matrix, which spreads those channels out and leaves their products as they were.
    """

    def __init__(self, kind: str, formats: Sequence[Format], bits: int) -> None:
        super().__init__(kind, formats)
        self._heads, self._size, self._bits = formats[0].heads // 2, formats[0].size * 32 // bits, bits
        self._group = self._size // formats[1].size

    @staticmethod
    def formats_for(plain: Format, bits: int) -> list[Format]:
        groups = Format(2 * plain.heads, plain.size // (32 if plain.size % 64 else 64), plain.dtype)
        return [Format(2 * plain.heads, plain.size * bits // 32, mx.uint32), groups, groups]

    def attend(self, views: Views, queries: mx.array, scale: float, cap: float | None) -> mx.array:
        return super().attend(views, self._turned(queries), scale, cap)

    def _turned(self, x: mx.array) -> mx.array:
        whole = self._size & -self._size  # the largest power of two that divides it
        return mx.hadamard_transform(x.reshape(-1, whole)).reshape(x.shape)

    def _stored(self, keys: mx.array, values: mx.array) -> Sequence[mx.array]:
        return mx.quantize(mx.concatenate([self._turned(keys), values], axis=1), self._group, self._bits)

    def _attention(
        self, queries: mx.array, held: list[mx.array], scale: float, cap: float | None, mask: mx.array | str | None
    ) -> mx.array:
        heads, group, bits = self._heads, self._group, self._bits
        if queries.shape[1] * queries.shape[2] >= 2 * heads * self._size:  # a plain copy is no larger than the scores
            plain = mx.dequantize(held[0], held[1], held[2], group, bits)
            return super()._attention(queries, [plain[:, :heads], plain[:, heads:]], scale, cap, mask)

        def product(first: int, transposes: bool) -> Product:
            packed, scales, biases = (part[:, first : first + heads, None] for part in held)
            return lambda x: mx.quantized_matmul(x, packed, scales, biases, transposes, group, bits)

        return _unfused(queries, heads, product(0, True), product(heads, False), scale, cap, mask)


def _as_grid(tokens: mx.array, view: View) -> mx.array:
    """[seats, heads, depth, head size]"""
    tokens = view.select(tokens)
    if view.depth == 1:
        return tokens
    return tokens.reshape(view.seats, view.depth, -1, tokens.shape[-1]).transpose(0, 2, 1, 3)


def _unfused(
    queries: mx.array,
    kv_heads: int,
    with_keys: Product,
    with_values: Product,
    scale: float,
    cap: float | None,
    mask: mx.array | str | None,
) -> mx.array:
    """MLX has no fused kernel for quantised KV, or for Gemma 2's cap on the scores."""
    seats, _, depth, size = queries.shape
    scores = with_keys((queries * (scale / (cap or 1))).reshape(seats, kv_heads, -1, depth, size))
    scores, length = mx.tanh(scores) * cap if cap else scores, scores.shape[-1]
    if mask is not None:
        allowed = band(depth, length, length) if isinstance(mask, str) else mask
        scores = mx.where(allowed.reshape(-1, 1, 1, depth, length), scores, -mx.inf)
    return with_values(mx.softmax(scores, axis=-1, precise=True)).reshape(queries.shape)
