"""Rank 0's runner. It tells the other ranks of each pass, and of what became of the KV since the last."""

import itertools
import weakref
from collections import deque
from typing import Any

import mlx.core as mx

from mlx_engine.device import Device
from mlx_engine.distributed.link import Link
from mlx_engine.model.attention import Segment
from mlx_engine.model.config import Architecture
from mlx_engine.model.kv import KVBuffers
from mlx_engine.model.loading import Network
from mlx_engine.model.runner import K, Runner
from mlx_engine.schedule.layout import Extent

# The ring back end spins while it waits for a peer, so idle ranks sleep and then meet.
NAP_SECONDS = 0.1


class LeadingRunner(Runner):
    idle_seconds = NAP_SECONDS

    def __init__(self, network: Network, architecture: Architecture, device: Device, link: Link) -> None:
        super().__init__(network, architecture, device)
        self._link = link
        self._names: weakref.WeakKeyDictionary[KVBuffers, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._events: deque[list[Any]] = deque()

    def await_followers(self) -> None:
        """Once all is loaded, so that no rank starts a pass, or a clock, while another is still busy."""
        with self._link.guarded():
            self._link.gather("ready")

    def new_kv(self, kind: type[K]) -> K:
        kv = super().new_kv(kind)
        kv.observer = self
        self._events.append(["new", self._name(kv)])
        return kv

    def shared(self, source: KVBuffers, twin: KVBuffers) -> None:
        self._events.append(["share", self._name(twin), self._names[source]])

    def resized(self, kv: KVBuffers, extent: Extent, filled: int) -> None:
        self._events.append(["resize", self._names[kv], extent, filled])

    def forward(self, tokens: mx.array, segments: list[Segment], rows: list[int]) -> mx.array | None:
        with self._link.guarded():
            spans = [(self._names[kv], start, end) for kv, start, end in segments]
            self._send(["pass", spans, bool(rows)], tokens.size)
            # The tokens may still be lazy, so they go through the graph and not in the message.
            return super().forward(self._link.from_leader(tokens), segments, rows)

    def rest(self) -> None:
        with self._link.guarded():
            self._send(["nap"])
            mx.synchronize(mx.default_stream(mx.cpu))

    def after_failure(self) -> None:
        self._link.lose()

    def close(self) -> None:
        if not self._link.is_lost:
            self._send(["stop"])
            mx.synchronize(mx.default_stream(mx.cpu))
            self._link.allow_silence()

    def _send(self, last: list[Any], tokens: int = 0) -> None:
        self._link.expect_progress(tokens)
        self._link.send([*(self._events.popleft() for _ in range(len(self._events))), last])

    def _name(self, kv: KVBuffers) -> int:
        self._names[kv] = name = next(self._numbers)
        weakref.finalize(kv, self._events.append, ["free", name])
        return name
