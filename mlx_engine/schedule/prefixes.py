"""The KV of finished sequences, kept so that a prompt which starts the same way can resume from it."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlx_engine.schedule.layout import KV, KVLayout

# Bounds the cost of a look-up, and the number of buffers, of which Metal allows 499,000.
MAX_ENTRIES = 256


def common_length(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    differs = np.frombuffer(first, np.intc, length) != np.frombuffer(second, np.intc, length)
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: "array[int]"
    kv: KV
    # A place where prompts branch, such as the end of a system prompt. Only eviction removes it.
    is_landmark: bool = False


class PrefixCache:
    """Least recently used first. Each entry owns its buffers, so `size` is their plain sum."""

    def __init__(self, layout: KVLayout) -> None:
        self._layout = layout
        self._entries: dict[Prefix, None] = {}
        self.size = 0

    def __iter__(self) -> Iterator[Prefix]:
        return iter(self._entries)

    def touch(self, entry: Prefix) -> None:
        self._entries[entry] = self._entries.pop(entry)

    def has(self, tokens: "array[int]") -> bool:
        return any(entry.tokens == tokens for entry in self._entries)

    def add(self, new: Prefix, supersedes_below: int = 0) -> None:
        """Keeps `new` unless another entry serves as well, and drops those that it makes needless.

        Its own prefixes shorter than `supersedes_below` are earlier turns of its conversation.
        """
        earliest = self._layout.earliest_resume(new.kv.extent)
        for old in list(self._entries):
            shared = common_length(old.tokens, new.tokens)
            old_earliest = self._layout.earliest_resume(old.kv.extent)
            if shared == len(new.tokens) and old_earliest <= earliest and not new.is_landmark:
                self.touch(old)
                return
            is_needless = earliest <= old_earliest or shared < supersedes_below
            if shared == len(old.tokens) and is_needless and not old.is_landmark:
                self._remove(old)
        self._entries[new] = None
        self.size += self._layout.size(new.kv.extent)
        if len(self._entries) > MAX_ENTRIES:
            self._remove(next(iter(self._entries)))

    def shrink_to(self, size: int) -> None:
        while self.size > size:
            self._remove(next(iter(self._entries)))

    def _remove(self, entry: Prefix) -> None:
        del self._entries[entry]
        self.size -= self._layout.size(entry.kv.extent)
