"""What a layer remembers of each sequence, and the moves by which the scheduler rearranges it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from mlx_engine.model.pack import View, Views
from mlx_engine.sample.arrays import from_numpy
from mlx_engine.schedule.layout import SNAPSHOT
from mlx_engine.schedule.plan import Buffer, Moves, Piece, Place
from mlx_engine.schedule.prefixes import Stretch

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


def exported(states: Sequence[Buffers], pieces: list[Piece]) -> list[memoryview] | None:
    """The bytes of these positions in each layer, as `imported` takes them. None if they hold a NaN."""
    cuts = [(at.buffer.name, at.seat, slice(start - at.origin, end - at.origin)) for at, start, end in pieces]
    parts = [
        mx.concatenate([buffers[name][seat, :, columns] for name, seat, columns in cuts], 1)
        for state in states
        for buffers in state.held
    ]
    is_finite = mx.stack([mx.isfinite(part).all() for part in parts]).all()
    mx.eval(is_finite, parts := [part.flatten().view(mx.uint8) for part in parts])
    return [np.array(part).data for part in parts] if is_finite else None


def imported(states: Sequence[Buffers], data: memoryview, held: Stretch, place: Place, start: int, end: int) -> None:
    """Writes the positions from `start` to `end` into a seat, out of bytes that hold more."""
    shift = held.start if held.kind == SNAPSHOT else place.origin  # a snapshot's one column stands for any position
    made, offset, name = [], 0, place.buffer.name
    for buffers, form in (pair for state in states for pair in zip(state.held, state.formats, strict=True)):
        size = form.nbytes * (held.end - held.start)
        part = from_numpy(np.frombuffer(data, np.uint8, size, offset)).view(form.dtype)
        part = part.reshape(1, form.heads, -1, form.size)[:, :, start - held.start : end - held.start]
        buffers[name][place.seat : place.seat + 1, :, start - shift : end - shift] = part
        made.append(buffers[name])
        offset += size
    mx.async_eval(made)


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
