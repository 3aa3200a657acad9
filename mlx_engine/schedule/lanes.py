"""Where KV lies. Planning only rearranges references to it; `Seating` then works out the fewest copies."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from mlx_engine.schedule.layout import SNAPSHOT, Extent, KVLayout
from mlx_engine.schedule.plan import Buffer, Fill, Moves, Piece, Place

# Sharing saves the host's time. Past this length attention keeps the device busy anyway.
_LONGEST_SHARED = 4096


class Lane:
    """One kind of KV for one sequence, or for one segment of a cached prefix."""

    __slots__ = ("extent", "kind", "pieces", "place")

    def __init__(self, kind: str, extent: Extent, pieces: list[Piece]) -> None:
        self.kind, self.extent = kind, extent
        self.pieces = pieces  # where its contents are, until the next moves
        self.place: Place | None = None

    def read(self, start: int, end: int) -> list[Piece]:
        inside = (piece for piece in self.pieces if piece.start < end and piece.end > start)
        return [Piece(piece.place, max(piece.start, start), min(piece.end, end)) for piece in inside]

    def part(self, start: int, end: int) -> "Lane":
        """A snapshot has no parts: it is the state at `end`."""
        if self.kind == SNAPSHOT:
            return Lane(self.kind, self.extent, self.pieces)
        return Lane(self.kind, Extent(start, end - start), self.read(start, end))

    def reshape(self, extent: Extent) -> None:
        self.extent, self.pieces = extent, self.read(extent.start, extent.start + extent.capacity)


Lanes = dict[str, Lane]  # by kind


def size_of(lanes: Lanes, layout: KVLayout) -> int:
    return sum(lane.extent.capacity * layout.kinds[kind].position_bytes for kind, lane in lanes.items())


class Seating:
    """Gives each lane a seat in a buffer. Those of one party that have about one length share a buffer."""

    def __init__(self, layout: KVLayout) -> None:
        self._layout = layout
        self._names = itertools.count()
        self._buffers: set[Buffer] = set()
        self._is_lost = False
        self.size = 0  # of all buffers

    def lose_all(self) -> None:
        self._buffers, self._is_lost, self.size = set(), True, 0

    def share(self, parties: list[list[Lane]], spare: int) -> tuple[dict[Buffer, list[Lane]], int]:
        """The buffers that are to be shared, and the bytes of padding that they take, which `spare` bounds."""
        groups: dict[tuple[int, str, int], list[Lane]] = {}
        for party, lane in ((party, lane) for party, lanes in enumerate(parties) for lane in lanes):
            if self._layout.shares_buffers and lane.extent.capacity <= _LONGEST_SHARED:
                # Within a factor of two, so that a long one pads no short one.
                groups.setdefault((party, lane.kind, (lane.extent.capacity - 1).bit_length()), []).append(lane)
        shared: dict[Buffer, list[Lane]] = {}
        padding = 0
        for group in (group for group in groups.values() if len(group) > 1):
            present = self._present_buffer(group)
            buffer = present if present and present not in shared else self._new_buffer(group)
            used = sum(lane.extent.capacity for lane in group) * self._layout.kinds[buffer.kind].position_bytes
            if padding + self._size(buffer) - used <= spare:
                shared[buffer] = group
                padding += self._size(buffer) - used
        return shared, padding

    def seat(self, shared: dict[Buffer, list[Lane]], every: Iterable[Lane]) -> Moves:
        """Seats those together, and each other lane alone. Buffers that are left empty are freed."""
        fills = [fill for buffer, group in shared.items() for fill in self._fill(buffer, group)]
        buffers, together = set(shared), {lane for group in shared.values() for lane in group}
        for lane in (lane for lane in every if lane not in together):
            place = lane.place
            if place and place.buffer.seats == 1 and (place.origin, place.buffer.capacity) == lane.extent:
                buffers.add(place.buffer)
            else:
                buffers.add(buffer := self._new_buffer([lane]))
                fills += self._fill(buffer, [lane])
        moves = Moves(tuple(fills), tuple(self._buffers - buffers), self._is_lost)
        self.size += sum(map(self._size, buffers - self._buffers)) - sum(map(self._size, moves.frees))
        self._buffers, self._is_lost = buffers, False
        return moves

    def _present_buffer(self, group: list[Lane]) -> Buffer | None:
        """The one that most of them are in, if it still suits. A quarter of its seats may be empty."""
        capacity = max(lane.extent.capacity for lane in group)
        for buffer, _ in Counter(lane.place.buffer for lane in group if lane.place).most_common(1):
            if buffer.capacity == capacity and 3 * buffer.seats <= 4 * len(group) <= 4 * buffer.seats:
                return buffer
        return None

    def _new_buffer(self, group: list[Lane]) -> Buffer:
        return Buffer(next(self._names), group[0].kind, len(group), max(lane.extent.capacity for lane in group))

    def _fill(self, buffer: Buffer, group: list[Lane]) -> Iterator[Fill]:
        seats = {lane: lane.place.seat for lane in group if lane.place and lane.place.buffer == buffer}
        empty = iter(sorted(set(range(buffer.seats)) - set(seats.values())))
        for lane in group:
            place = Place(buffer, seats[lane] if lane in seats else next(empty), lane.extent.start)
            if place != lane.place:
                yield Fill(place, tuple(lane.pieces))
            lane.place = place
            lane.pieces = [Piece(place, place.origin, place.origin + lane.extent.capacity)]

    def _size(self, buffer: Buffer) -> int:
        return buffer.seats * buffer.columns * self._layout.kinds[buffer.kind].position_bytes
