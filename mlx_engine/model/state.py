"""What a layer remembers of each sequence, and the moves by which the scheduler rearranges it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx

from mlx_engine.model.pack import View, Views, band
from mlx_engine.schedule.plan import Buffer, Moves

# While a buffer is copied it exists twice, so large moves are finished a few layers at a time.
COPY_AT_ONCE = 32 * 10**6


class _Source(NamedTuple):
    buffer: Buffer
    seat: int
    start: int  # a column
    end: int


class _Run(NamedTuple):
    """Neighbouring seats that are filled alike, from neighbouring seats."""

    seat: int
    seats: int
    sources: list[_Source]  # of the first


class Copies(NamedTuple):
    """The moves of one kind, in the form that each layer of that kind applies."""

    fills: dict[Buffer, list[_Run]]
    frees: list[int]
    starts_afresh: bool


class Format(NamedTuple):
    """Of one of the arrays in which a layer keeps its state."""

    heads: int
    size: int
    dtype: mx.Dtype

    @property
    def nbytes(self) -> int:
        return self.heads * self.size * self.dtype.size


class Movable(Protocol):
    @property
    def kind(self) -> str: ...

    def apply(self, copies: Copies) -> list[mx.array]:
        """Gives the arrays that it made, which are still lazy."""


class Buffers:
    """One layer's state. For each format and buffer, it holds an array of [seats, heads, columns, size]."""

    def __init__(self, kind: str, formats: Sequence[Format]) -> None:
        self.kind, self.formats = kind, formats
        self.held: list[dict[int, mx.array]] = [{} for _ in formats]

    def apply(self, copies: Copies) -> list[mx.array]:
        for buffers, form in zip(self.held, self.formats, strict=True):
            if copies.starts_afresh:
                buffers.clear()
            filled = {b: [_joined(buffers, form, b, run) for run in runs] for b, runs in copies.fills.items()}
            for buffer, blocks in filled.items():
                if buffer.name not in buffers:
                    buffers[buffer.name] = mx.concatenate(blocks) if len(blocks) > 1 else blocks[0]
                    continue
                for run, block in zip(copies.fills[buffer], blocks, strict=True):
                    buffers[buffer.name][run.seat : run.seat + run.seats] = block
            for name in copies.frees:
                del buffers[name]
        return [buffers[buffer.name] for buffers in self.held for buffer in copies.fills]

    def arrays(self, views: Views) -> list[mx.array]:
        """Those that a pass with these views wrote to."""
        return [buffers[view.buffer] for buffers in self.held for view in views.each]

    def seats_of(self, part: int, view: View) -> mx.array:
        whole = self.held[part][view.buffer]
        return whole if len(whole) == view.seats else whole[view.read]

    def replace_seats(self, view: View, *parts: mx.array) -> None:
        for buffers, part in zip(self.held, parts, strict=True):
            if len(buffers[view.buffer]) == view.seats:
                buffers[view.buffer] = part
            else:
                buffers[view.buffer][view.read] = part


class KVState(Buffers):
    """Keys and values in time order. They, and queries, come as [tokens, heads, 1, head size]."""

    def write(self, views: Views, keys: mx.array, values: mx.array) -> None:
        for view in views.each:
            for buffers, new in zip(self.held, (keys, values), strict=True):
                if isinstance(view.write, tuple):
                    buffers[view.buffer][view.write] = _as_grid(new, view)
                else:
                    buffers[view.buffer] = mx.put_along_axis(buffers[view.buffer], view.write, _as_grid(new, view), 2)

    def attend(self, views: Views, queries: mx.array, scale: float, cap: float | None) -> mx.array:
        """Gives [tokens, heads x head size]."""
        outputs, (keys, values) = [], self.held
        for view in views.each:
            inputs = _as_grid(queries, view), keys[view.buffer][view.read], values[view.buffer][view.read]
            if cap is None:
                output = mx.fast.scaled_dot_product_attention(*inputs, scale=scale, mask=view.mask)
            else:
                output = _capped_attention(*inputs, scale, cap, view.mask)
            output = output.transpose(0, 2, 1, 3) if view.depth > 1 else output
            outputs.append(output.reshape(view.seats * view.depth, -1))
        return views.gathered(outputs)


def _joined(buffers: dict[int, mx.array], form: Format, target: Buffer, run: _Run) -> mx.array:
    parts = [buffers[b.name][seat : seat + run.seats, :, start:end] for b, seat, start, end in run.sources]
    columns = target.columns - sum(source.end - source.start for source in run.sources)
    # Concatenation always copies, even with no zeros. A bare slice would keep its whole parent alive.
    return mx.concatenate([*parts, mx.zeros((run.seats, form.heads, columns, form.size), form.dtype)], 2)


def make_moves(moves: Moves, states: Sequence[Movable]) -> None:
    if moves == Moves():
        return
    copies = {kind: _copies(moves, kind) for kind in {state.kind for state in states}}
    growing = {fill.place.buffer for fill in moves.fills}
    growth = {
        kind: sum(
            sign * b.seats * b.columns
            for sign, each in ((1, growing), (-1, moves.frees))
            for b in each
            if b.kind == kind
        )
        for kind in copies
    }
    made: list[mx.array] = []
    for state in sorted(states, key=lambda state: growth[state.kind] > 0):  # what frees memory goes first
        made += state.apply(copies[state.kind])
        if sum(array.nbytes for array in made) > COPY_AT_ONCE:
            mx.eval(made)
            made = []
    mx.async_eval(made)


def _copies(moves: Moves, kind: str) -> Copies:
    fills: dict[Buffer, list[_Run]] = {}
    for (buffer, seat, _), pieces in sorted(fill for fill in moves.fills if fill.place.buffer.kind == kind):
        sources = [_Source(at.buffer, at.seat, start - at.origin, end - at.origin) for at, start, end in pieces]
        runs = fills.setdefault(buffer, [])
        if runs and (seat, sources) == _next_in(runs[-1]):
            runs[-1] = runs[-1]._replace(seats=runs[-1].seats + 1)
        else:
            runs.append(_Run(seat, 1, sources))
    return Copies(fills, [buffer.name for buffer in moves.frees if buffer.kind == kind], moves.starts_afresh)


def _next_in(run: _Run) -> tuple[int, list[_Source]]:
    return run.seat + run.seats, [source._replace(seat=source.seat + run.seats) for source in run.sources]


def _as_grid(tokens: mx.array, view: View) -> mx.array:
    """[seats, heads, depth, head size]"""
    tokens = view.select(tokens)
    if view.depth == 1:
        return tokens
    return tokens.reshape(view.seats, view.depth, -1, tokens.shape[-1]).transpose(0, 2, 1, 3)


def _capped_attention(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, cap: float, mask: mx.array | str | None
) -> mx.array:
    """Gemma 2's, for which MLX has no fused kernel."""
    seats, kv_heads, length, size = keys.shape
    depth = queries.shape[2]
    grouped = (queries * (scale / cap)).reshape(seats, kv_heads, -1, depth, size)
    scores = mx.tanh(grouped @ keys[:, :, None].swapaxes(-1, -2)) * cap
    if mask is not None:
        allowed = band(depth, length, length) if isinstance(mask, str) else mask
        scores = mx.where(allowed.reshape(-1, 1, 1, depth, length), scores, -mx.inf)
    return (mx.softmax(scores, axis=-1, precise=True) @ values[:, :, None]).reshape(queries.shape)
