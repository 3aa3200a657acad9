"""The files. Each holds one kind of state for some positions within one block of tokens.

A file's name is a hash of the model and all the tokens before its block, then its kind and positions, then a hash of
its own tokens. So prompts that start alike share files, and no index has to be kept in step between processes.
Inside are the block's tokens up to its end, the state's bytes, and a checksum of those and the name.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import time
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mlx_engine.errors import ModelLoadError
from mlx_engine.schedule.layout import SNAPSHOT
from mlx_engine.schedule.prefixes import Stretch, common_length

BLOCK = 128
_FORMAT = 1  # raise it when the files change, or the numbers that a layer keeps
MAX_FILES = 8192  # which bounds the time of a look-up
_NAME = re.compile(r"([0-9a-f]{32})-([a-z]+)-([0-9]{1,9})-([0-9]{1,9})-([0-9a-f]{32})\.kv")
_PAGE = 4096  # the least that a file takes of a disk


class Entry(NamedTuple):
    name: str
    stretch: Stretch  # that the file holds
    usable_end: int  # where its tokens stop being those of the prompt


class Folder:
    """Its methods wait for the disk, so the worker calls them on another thread."""

    def __init__(self, path: Path, limit: int, identity: str) -> None:
        """`identity` is all that the state depends on, beside the tokens and the adapter."""
        self._path, self._limit, self._identity = path / "prefixes", limit, f"{_FORMAT} {identity}".encode()
        self._tokens_in = lru_cache(MAX_FILES)(self._read_tokens)
        try:
            self._make()
            self._path.chmod(0o700)  # which also fails if it is somebody else's
            self.make_room([], [])
        except OSError as error:
            raise ModelLoadError(f"The cache_dir {path} cannot be used ({error.strerror}). Choose another.") from None

    def entries(self, lineage: bytes, tokens: "array[int]") -> list[Entry]:
        """The files that hold some of these tokens' state. They count as just used."""
        names, found, now = defaultdict(list), [], time.time_ns()
        self._make()  # its owner may delete it at any time
        for parts in filter(None, map(_NAME.fullmatch, os.listdir(self._path))):  # noqa: PTH208
            names[parts[1]].append(parts)
        for first, block in self._blocks(lineage, tokens):
            for parts in names[block]:
                stretch = Stretch(parts[2], int(parts[3]), int(parts[4]))
                with contextlib.suppress(OSError):  # another process may have evicted it
                    end = first + common_length(self._tokens_in(parts[0], stretch.end - first), tokens, first)
                    if stretch.start < end and (end == stretch.end or stretch.kind != SNAPSHOT):
                        found.append(Entry(parts[0], stretch, end))
        self._touch(useful := _longest(found), now)
        return useful

    def read(self, entry: Entry, size: int) -> memoryview:
        """The state's `size` bytes. A file that has anything else is deleted, and raises OSError."""
        first = 4 * (entry.stretch.end - _block_of(entry.stretch))
        with (self._path / entry.name).open("rb") as file:
            data = memoryview(file.read(first + size + 5))
        if len(data) != first + size + 4 or data[-4:] != _checksum(entry.name, [data[:-4]]):
            raise self._discard(entry.name)
        return data[first:-4]

    def write(self, lineage: bytes, tokens: "array[int]", stretch: Stretch, parts: list[memoryview], now: int) -> None:
        own = tokens[_block_of(stretch) : stretch.end].tobytes()
        *_, (_, block) = self._blocks(lineage, tokens[: stretch.end])
        name = f"{block}-{stretch.kind}-{stretch.start}-{stretch.end}-{_digest(own)}.kv"
        handle, draft = tempfile.mkstemp(".part", dir=self._path)  # readable only by its owner
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines([own, *parts, _checksum(name, [memoryview(own), *parts])])
            Path(draft).replace(self._path / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        self._touch([Entry(name, stretch, stretch.end)], now)

    def make_room(self, sizes: list[int], kept: list[Entry]) -> int:
        """Deletes the least recently used files, but not `kept`. Says how many new ones of these sizes then fit."""
        files, names = [], {entry.name for entry in kept}
        for each in os.scandir(self._path):
            with contextlib.suppress(FileNotFoundError):
                if _NAME.fullmatch(each.name) or each.name.endswith(".part"):  # a kill may have left one
                    files.append((each.name in names, each.stat().st_mtime_ns, each.name, each.stat().st_size))
        files.sort(reverse=True)
        new = [(None, size + 4 * BLOCK + 4) for size in sizes]
        old = [(name, size) for _, _, name, size in files]
        first_others = sum(is_kept for is_kept, *_ in files)
        total = fitting = 0
        for count, (name, size) in enumerate([*old[:first_others], *new, *old[first_others:]], 1):
            taken = max(size, _PAGE)
            if total + taken <= self._limit and count <= MAX_FILES:
                total += taken
                fitting += name is None and fitting == count - 1 - first_others
            elif name:
                (self._path / name).unlink(missing_ok=True)
        return fitting

    def _make(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._path.mkdir(0o700, exist_ok=True)

    def _blocks(self, lineage: bytes, tokens: "array[int]") -> Iterator[tuple[int, str]]:
        """Each block's first position, and the hash of all that comes before it."""
        digest = hashlib.sha256(hashlib.sha256(self._identity).digest() + hashlib.sha256(lineage).digest())
        for first in range(0, len(tokens), BLOCK):
            yield first, digest.hexdigest()[:32]
            digest.update(tokens[first : first + BLOCK])

    def _read_tokens(self, name: str, count: int) -> "array[int]":
        with (self._path / name).open("rb") as file:
            data = file.read(4 * count) if 0 < count <= BLOCK else b""
        if not (data and len(data) == 4 * count and name.endswith(f"{_digest(data)}.kv")):
            raise self._discard(name)
        return array("i", data)

    def _touch(self, entries: list[Entry], now: int) -> None:
        """Earlier positions count as newer, since later ones are of no use without them."""
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                os.utime(self._path / entry.name, ns=(now, now - entry.stretch.start))

    def _discard(self, name: str) -> OSError:
        (self._path / name).unlink(missing_ok=True)
        return OSError(f"{name} is damaged")


def _longest(entries: list[Entry]) -> list[Entry]:
    """In order, and without those that add no position to the ones before."""
    kept, reached = [], dict.fromkeys((entry.stretch.kind for entry in entries), 0)
    for entry in sorted(entries, key=lambda entry: (entry.stretch.start, -entry.usable_end)):
        if entry.usable_end > reached[entry.stretch.kind]:
            reached[entry.stretch.kind] = entry.usable_end
            kept.append(entry)
    return kept


def _block_of(stretch: Stretch) -> int:
    return stretch.start // BLOCK * BLOCK


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _checksum(name: str, parts: list[memoryview]) -> bytes:
    value = zlib.crc32(name.encode())
    for part in parts:
        value = zlib.crc32(part, value)
    return value.to_bytes(4)
