"""How much room a sequence's KV needs, so that memory can be planned without touching it."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple, Self

BLOCK = 128
SNAPSHOT = "snapshot"  # the name of the kind of state that cannot rewind


class Extent(NamedTuple):
    """Room for `capacity` positions, from the position `start`."""

    start: int = 0
    capacity: int = 0


@dataclass(frozen=True)
class Kind:
    """The layers that keep the same positions: all of them, or a sliding window."""

    position_bytes: int  # over all those layers
    window: int | None = None
    block: int = BLOCK

    def reach(self, position: int) -> int:
        """The first position that `position` attends to."""
        return max(0, position - self.window + 1) if self.window else 0

    def kept_from(self, position: int) -> int:
        """A block beyond the window is kept, so that a prompt which differs near its end can resume."""
        return max(0, self.reach(position) - self.block)

    def holding(self, oldest: int, computed: int, end: int, length: int) -> Extent:
        """Room for computing up to `end` in a sequence of `length`. Positions before `oldest` are gone."""
        if self.window is None:
            return Extent(0, self._whole_blocks(max(end, length)))
        start = max(oldest, self.kept_from(computed))
        steady = self._whole_blocks(self.window + self.block) + self.block
        return Extent(start, min(self._whole_blocks(end), max(self._whole_blocks(end - start), steady)))

    def extended(self, extent: Extent, computed: int, end: int, length: int) -> Extent:
        """`extent`, unless it has run out or is left oversized by a chunk of the prompt."""
        wanted = self.holding(extent.start, computed, end, length)
        return extent if end - extent.start <= extent.capacity <= wanted.capacity else wanted

    def _whole_blocks(self, positions: int) -> int:
        return -(-positions // self.block) * self.block


@dataclass(frozen=True)
class Snapshots(Kind):
    """State that holds at one position only, as a recurrent layer's does. It resumes from a copy made there.

    Its extent only gives its size: `fixed` times `position_bytes`, and that again for up to `growing` positions.
    """

    fixed: int = 1
    growing: int = 0

    def holding(self, oldest: int, computed: int, end: int, length: int) -> Extent:
        return Extent(0, self.fixed + min(self._whole_blocks(end), self.growing))

    def extended(self, extent: Extent, computed: int, end: int, length: int) -> Extent:
        return extent if (wanted := self.holding(0, computed, end, length)) == extent else wanted


@dataclass(frozen=True)
class KVLayout:
    kinds: dict[str, Kind]
    shares_buffers: bool = True

    @property
    def rewinds(self) -> bool:
        return SNAPSHOT not in self.kinds

    @property
    def resumes_anywhere(self) -> bool:
        """If not, a prefix can be used only near the points that were saved."""
        return self.rewinds and self.window is None

    @property
    def window(self) -> int | None:
        return max((kind.window for kind in self.kinds.values() if kind.window), default=None)

    @property
    def block(self) -> int:
        return next(iter(self.kinds.values())).block

    def beside(self, other: Self) -> "KVLayout":
        """For two models that keep their KV at the same positions."""
        kinds = other.kinds | self.kinds
        for name in self.kinds.keys() & other.kinds.keys():
            own, theirs = self.kinds[name], other.kinds[name]
            window = max(own.window or 0, theirs.window or 0) or None
            kinds[name] = Kind(own.position_bytes + theirs.position_bytes, window, own.block)
        return KVLayout(kinds)

    def least_size(self, length: int, chunk: int = 1) -> int:
        """The bytes with which a sequence can reach `length`, `chunk` tokens at a time if need be."""
        rooms = ((kind, kind.holding(0, max(0, length - chunk), length, length)) for kind in self.kinds.values())
        return sum(kind.position_bytes * room.capacity for kind, room in rooms)

    def longest(self, budget: int, limit: int) -> int:
        """The most positions, up to `limit`, that one sequence can hold within `budget`."""
        return bisect.bisect_right(range(1, limit + 1), budget, key=self.least_size)
