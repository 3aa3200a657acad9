"""Turns tokens into text as they arrive, and cuts it at a stop string."""

import bisect
import codecs
from collections.abc import Callable, Sequence


class TextStream:
    """Its pieces add up to the decoding of all the ids. Bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, id_to_bytes: Callable[[int], bytes], drops_first_space: bool) -> None:
        self._id_to_bytes = id_to_bytes
        self._drops_space = drops_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token_id: int) -> str:
        data = self._id_to_bytes(token_id)
        if self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopFilter:
    """Holds back text for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._beginnings = stops, Beginnings(stops)
        self._held = ""
        self.stopped: str | None = None  # the one that was found
        self.cut = ""  # the stop string, and what came with it

    def push(self, text: str, final: bool = False) -> str:
        """The text that is now safe to show."""
        if self.stopped:
            return ""
        seen, text, self._held = len(self._held), self._held + text, ""
        # The stop that ends first wins, so that the cut does not depend on how the text was split.
        starts = ((stop, text.find(stop, max(0, seen - len(stop) + 1))) for stop in self._stops)
        if found := [(start + len(stop), start) for stop, start in starts if start >= 0]:
            end, start = min(found)
            self.stopped, self.cut = text[start:end], text[start:]
            return text[:start]
        if self._stops and not final:
            cut = self._beginnings.find(text)
            text, self._held = text[:cut], text[cut:]
        return text


class Beginnings:
    """Finds the tail of a text that may grow into one of some strings."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._sorted = sorted(strings)
        self._longest = max(map(len, strings), default=0)

    def find(self, text: str) -> int:
        """Where the longest such tail starts. Callers drop what is before it, so each place is passed over once."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            place = bisect.bisect_left(self._sorted, tail := text[start:])
            if place < len(self._sorted) and self._sorted[place].startswith(tail):
                return start
        return len(text)
