"""Turns tokens into text as they arrive, and cuts it at a stop string."""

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
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str, final: bool = False) -> str:
        """The text that is now safe to show."""
        if self.stopped:
            return ""
        text, self._held = self._held + text, ""
        # The stop that ends first wins, so that the cut does not depend on how the text was split.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)[1]]
        if self._stops and not final:
            cut = min(partial_start(text, stop) for stop in self._stops)
            text, self._held = text[:cut], text[cut:]
        return text


def partial_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
