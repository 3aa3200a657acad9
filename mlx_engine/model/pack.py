"""How the tokens of a pass, which lie one after another, map onto the buffers that hold their KV."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_engine.sample.arrays import from_numpy
from mlx_engine.schedule.layout import SNAPSHOT
from mlx_engine.schedule.plan import Buffer, Place, Span

_ALL = slice(None)
_WIDEST_COMPILED = 32


class View(NamedTuple):
    """One write and one attention call: a grid of `seats` by `depth` tokens, in one buffer."""

    buffer: int
    seats: int
    depth: int
    tokens: slice | mx.array | None  # those of the pass that fill the grid; None for all
    # A block of the buffer, or each token's column. For a snapshot, each seat's count.
    write: tuple[slice, ...] | mx.array
    read: tuple[slice, ...]
    mask: mx.array | str | None

    def select(self, tokens: mx.array) -> mx.array:
        return tokens if self.tokens is None else tokens[self.tokens]


class Views(NamedTuple):
    """The same for all layers of one kind, so it is worked out once a pass."""

    each: list[View]
    order: mx.array | None  # where each token is in the views' grids, unless those are the pass itself

    def gathered(self, grids: list[mx.array]) -> mx.array:
        """The views' results, in the order of the pass."""
        joined = mx.concatenate(grids) if len(grids) > 1 else grids[0]
        return joined if self.order is None else joined[self.order]


class _Member(NamedTuple):
    place: Place
    token: int  # the index of its first in the pass
    column: int
    depth: int  # its number of tokens
    tile: tuple[int, int] | None  # columns that all attend to one another. Such a member has a buffer to itself.


class Pack:
    def __init__(
        self,
        spans: Sequence[Span],
        windows: dict[str, int | None],
        both_ways: tuple[str, ...] = (),
        is_encoder: bool = False,
    ) -> None:
        """`windows` gives each kind's window. In the kinds `both_ways`, a tile attends to all of itself."""
        self.positions = mx.array([position for span in spans for position in range(span.start, span.end)])
        self.views = {
            kind: _views(spans, kind, window, kind in both_ways, is_encoder) for kind, window in windows.items()
        }
        # A compiled layer is traced again for each width, and such passes have few widths.
        self.only_decodes = self.positions.size == len(spans) <= _WIDEST_COMPILED
        ends = list(accumulate(span.end - span.start for span in spans))
        tiles = ((span.tile, end - span.end) for span, end in zip(spans, ends, strict=True))
        self.image_tokens = [position + shift for tile, shift in tiles if tile for position in range(*tile)]
        self.outputs = [i for span, end in zip(spans, ends, strict=True) for i in range(end - span.outputs, end)]


def band(queries: int, keys: int, window: int) -> mx.array:
    """True where a query, of the last positions, may see a key."""
    query, key = mx.arange(keys - queries, keys)[:, None], mx.arange(keys)
    return (key <= query) & (key > query - window)


def _views(spans: Sequence[Span], kind: str, window: int | None, is_both_ways: bool, is_encoder: bool) -> Views:
    by_buffer: dict[Buffer, list[_Member]] = {}
    width = 0
    for start, end, _, places, tile, _ in spans:
        place = places[kind]
        column = 0 if kind == SNAPSHOT else start - place.origin
        columns = (tile[0] - place.origin, tile[1] - place.origin) if tile and is_both_ways else None
        by_buffer.setdefault(place.buffer, []).append(_Member(place, width, column, end - start, columns))
        width += end - start
    views, order, filled = [], [0] * width, 0
    for buffer, members in by_buffer.items():
        first_seat = min(member.place.seat for member in members)
        is_aligned = all(m[2:] == members[0][2:] and m.place.seat == first_seat + i for i, m in enumerate(members))
        depth, seats = max(member.depth for member in members), len(members) if is_aligned else buffer.seats
        grid = [0] * (seats * depth)
        for place, token, _, count, _ in members:
            at = (place.seat - first_seat * is_aligned) * depth
            grid[at : at + count] = range(token, token + count)
            order[token : token + count] = range(filled + at, filled + at + count)
        filled += len(grid)
        if kind == SNAPSHOT:
            access = _by_seat(buffer, members, depth, is_aligned)
        else:
            access = _aligned(members, window) if is_aligned else _ragged(buffer, members, depth, window)
        views.append(View(buffer.name, seats, depth, _selection(grid, width), *access))
        if is_encoder:
            views[-1] = views[-1]._replace(mask=_both_sides(members, seats, depth, window, is_aligned))
    return Views(views, None if filled == width and order == list(range(width)) else mx.array(order))


def _selection(indices: list[int], width: int) -> slice | mx.array | None:
    if indices != list(range(indices[0], indices[0] + len(indices))):
        return mx.array(indices)
    return None if len(indices) == width else slice(indices[0], indices[-1] + 1)


def _by_seat(
    buffer: Buffer, members: list[_Member], depth: int, is_aligned: bool
) -> tuple[Any, tuple[slice, ...], Any]:
    """Where the grid has no token, the mask leaves the state as it is."""
    if is_aligned:
        seats = (slice(members[0].place.seat, members[-1].place.seat + 1),)
        return seats, seats, None
    counts = np.zeros(buffer.seats, np.int32)
    for member in members:
        counts[member.place.seat] = member.depth
    return from_numpy(counts), (_ALL,), from_numpy(np.arange(depth) < counts[:, None])


def _aligned(members: list[_Member], window: int | None) -> tuple[tuple[slice, ...], tuple[slice, ...], Any]:
    """Neighbouring seats that are at the same column, or a seat by itself."""
    place, _, column, count, tile = members[0]
    seats, end = slice(place.seat, place.seat + len(members)), column + count
    first = max(0, column - window + 1) if window else 0
    mask: mx.array | str | None = None if count == 1 else "causal"
    if tile:
        is_inside = (mx.arange(first, end) >= tile[0]) & (mx.arange(first, end) < tile[1])
        is_later = mx.arange(first, end) > mx.arange(column, end)[:, None]
        mask = band(count, end - first, window or end) | (is_later & is_inside & is_inside[-count:, None])
    elif window and end - first > window:
        mask = band(count, end - first, window)
    return (seats, _ALL, slice(column, end)), (seats, _ALL, slice(first, end)), mask


def _both_sides(members: list[_Member], seats: int, depth: int, window: int | None, is_aligned: bool) -> Any:
    """An encoder's mask. Each member is a whole text."""
    distance = mx.abs(mx.arange(depth)[:, None] - mx.arange(depth))
    if is_aligned:
        return distance < window if window and depth > window else None
    lengths = np.zeros((seats, 1, 1, 1), np.int32)
    for member in members:
        lengths[member.place.seat] = member.depth
    return ((mx.arange(depth) < from_numpy(lengths)) & (distance < (window or depth))) | (distance == 0)


def _ragged(
    buffer: Buffer, members: list[_Member], depth: int, window: int | None
) -> tuple[mx.array, tuple[slice, ...], mx.array]:
    """Where the grid has no token, the write goes to the spare column and the result is dropped."""
    columns = np.full((buffer.seats, 1, depth, 1), buffer.capacity, np.int32)
    for place, _, column, count, _ in members:
        columns[place.seat, 0, :count, 0] = range(column, column + count)
    first = max(0, min(member.column for member in members) - window + 1) if window else 0
    end = max(member.column + member.depth for member in members)
    distance = np.minimum(columns, end - 1) - np.arange(first, end, dtype=np.int32)
    mask = (distance >= 0) & (distance < window) if window else distance >= 0
    return from_numpy(columns), (_ALL, _ALL, slice(first, end)), from_numpy(mask)
