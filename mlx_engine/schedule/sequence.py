"""A sequence is its tokens and a count of how many of them are computed."""

import time
from array import array
from collections.abc import Sequence as Tokens
from itertools import cycle, islice
from typing import NamedTuple

from mlx_engine.request import PlacedTile, Request
from mlx_engine.schedule.lanes import Lanes
from mlx_engine.schedule.plan import Span

_SIGN = -(2**31)


class Sequence:
    """A prompt is many tokens that are not computed, and decoding is one. Only this package writes these fields."""

    __slots__ = (
        "awaits_disk",
        "cached_tokens",
        "computed",
        "drafted",
        "failed_reads",
        "has_borrowed",
        "is_paused",
        "lanes",
        "marks",
        "may_borrow",
        "prompt_length",
        "queued_at",
        "request",
        "tokens",
        "turn_start",
        "unread",
    )

    generates = True  # whether a token follows from its output

    def __init__(self, request: Request) -> None:
        self.request, self.queued_at = request, time.perf_counter()
        self.tokens = array("i", request.prompt.ids)
        for tile in request.prompt.tiles:
            # Below zero, the tokens spell the image's digest. So two images never count as the same prefix.
            words = [word | _SIGN for word in array("i", tile.digest)]
            self.tokens[tile.start : tile.end] = array("i", islice(cycle(words), tile.end - tile.start))
        self.prompt_length = len(self.tokens)
        self.unread = 0  # tokens that passes will give, and that are not yet in `tokens`
        self.computed = 0
        self.drafted = 0  # the same count for a draft model
        self.lanes: Lanes = {}  # empty while it holds no KV
        self.is_paused = False  # it keeps its place, but sits out passes
        self.awaits_disk, self.failed_reads = False, 0  # it sits out passes while its prefix is looked for there
        self.turn_start = 0  # its length when it last got a place
        self.cached_tokens: int | None = None  # set when it first runs
        self.may_borrow, self.has_borrowed = True, False  # a prefix that another sequence computed
        self.marks: tuple[int, ...] = ()  # positions to cache before a window drops them, or a snapshot moves on

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unread

    @property
    def max_length(self) -> int:
        return self.request.max_length

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) + self.unread - self.computed

    @property
    def first_output(self) -> int:
        """The first position whose output is wanted. A prefix cannot stand in for that one."""
        return self.length - 1

    def outputs_in(self, count: int) -> int:
        """Of its next `count` positions."""
        return max(0, self.computed + count - max(self.computed, self.first_output))

    @property
    def lineage(self) -> bytes:
        """What its KV depends on beside its tokens. Prefixes are shared only within one."""
        return self.request.adapter.digest if self.request.adapter else b""

    @property
    def room(self) -> int:
        """The position at which its KV would have to grow."""
        return min(lane.extent.start + lane.extent.capacity for lane in self.lanes.values())

    @property
    def next_tile(self) -> PlacedTile | None:
        """The first that is not computed."""
        return next((tile for tile in self.request.prompt.tiles if tile.start >= self.computed), None)

    def outside_tiles(self, position: int) -> int:
        """`position`, or the start of the tile that it would split."""
        return next((tile.start for tile in self.request.prompt.tiles if tile.start < position < tile.end), position)

    def span(self, start: int, end: int, outputs: int, tile: PlacedTile | None = None) -> Span:
        places = {kind: lane.place for kind, lane in self.lanes.items() if lane.place}
        image = (tile.start, tile.end) if tile and tile.start < end else None
        return Span(start, end, outputs, places, image, self.request.adapter.number if self.request.adapter else 0)


class Draft(NamedTuple):
    """What speculation offers for one sequence's next pass."""

    guesses: Tokens[int] = ()
    drafted: int = 0  # how many of its tokens a draft model has now computed
