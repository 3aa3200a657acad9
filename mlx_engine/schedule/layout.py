"""The geometry of a sequence's KV buffers, so that memory can be planned without touching them."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

BLOCK = 128


class Extent(NamedTuple):
    """Full layers have room for positions from 0; window layers, from `window_start`."""

    full_capacity: int = 0
    window_start: int = 0
    window_capacity: int = 0


class KV(Protocol):
    """One sequence's keys and values, as the scheduler sees them."""

    extent: Extent

    def share(self) -> Self:
        """A second handle on the same contents. Writes through one do not reach the other."""

    def resize(self, extent: Extent, filled: int) -> None:
        """Takes on `extent`, keeping the positions below `filled` that lie in it."""


@dataclass(frozen=True)
class KVLayout:
    full_bytes: int  # a position, over all full layers
    window_bytes: int = 0  # a position, over all window layers
    window: int | None = None
    block: int = BLOCK

    def size(self, extent: Extent) -> int:
        return extent.full_capacity * self.full_bytes + extent.window_capacity * self.window_bytes

    def least_size(self, length: int) -> int:
        """The bytes with which a sequence can reach `length`, a token at a time if need be."""
        return self.size(self.holding(0, length - 1, length, length))

    def longest(self, budget: int, limit: int) -> int:
        """The most positions, up to `limit`, that one sequence can hold within `budget`."""
        return bisect.bisect_right(range(1, limit + 1), budget, key=self.least_size)

    def holding(self, oldest: int, computed: int, end: int, length: int) -> Extent:
        """Buffers for computing up to `end` in a sequence of `length`. Positions before `oldest` are gone."""
        full_capacity = self._whole_blocks(max(end, length))
        if self.window is None:
            return Extent(full_capacity)
        # A block beyond the window is kept, so that a prompt which differs near the end can resume.
        kept = self.window - 1 + self.block
        start = max(oldest, computed - kept)
        steady = self._whole_blocks(kept + 1) + self.block
        capacity = min(self._whole_blocks(end), max(self._whole_blocks(end - start), steady))
        return Extent(full_capacity, start, capacity)

    def extended(self, extent: Extent, computed: int, end: int, length: int) -> Extent:
        """`extent`, changed only where it has run out or is left oversized by a prefill chunk."""
        wanted = self.holding(extent.window_start, computed, end, length)
        if end - extent.window_start <= extent.window_capacity <= wanted.window_capacity:
            return Extent(wanted.full_capacity, extent.window_start, extent.window_capacity)
        return wanted

    def earliest_resume(self, extent: Extent) -> int:
        """The first position whose whole window is still in the buffers."""
        return extent.window_start + self.window - 1 if self.window and extent.window_start else 0

    def _whole_blocks(self, positions: int) -> int:
        return -(-positions // self.block) * self.block
