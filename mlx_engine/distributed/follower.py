"""What every rank but 0 does: it decides nothing, and repeats rank 0's passes on its own heads."""

import time
from typing import Any

import mlx.core as mx

from mlx_engine.device import Device
from mlx_engine.distributed.leader import NAP_SECONDS
from mlx_engine.distributed.link import Link
from mlx_engine.distributed.share import ShareRequest, load_share
from mlx_engine.model.attention import Segment
from mlx_engine.model.kv import KVBuffers
from mlx_engine.model.runner import Runner
from mlx_engine.schedule.layout import Extent


def follow(link: Link) -> None:
    """Returns when rank 0 has finished."""
    with link.guarded():
        settings = link.receive()
    if settings is None:
        return  # rank 0 needed no model
    follower = _Follower(link, Runner(*load_share(link, ShareRequest(*settings), Device.detect())))
    with link.guarded():
        link.gather("ready")
        while follower.obey_next_message():
            pass
    link.allow_silence()


class _Follower:
    def __init__(self, link: Link, runner: Runner) -> None:
        self._link, self._runner = link, runner
        self._kv: dict[int, KVBuffers] = {}

    def obey_next_message(self) -> bool:
        self._link.expect_progress()
        for event in self._link.receive():
            match event:
                case ["new", name]:
                    self._kv[name] = self._runner.new_kv(KVBuffers)
                case ["share", name, source]:
                    self._kv[name] = self._kv[source].share()
                case ["resize", name, extent, filled]:
                    self._kv[name].resize(Extent(*extent), filled)
                case ["free", name]:
                    del self._kv[name]
                case ["pass", spans, samples]:
                    self._run_pass(spans, samples)
                case ["nap"]:
                    time.sleep(NAP_SECONDS)
                case _:
                    return False
        return True

    def _run_pass(self, spans: list[Any], samples: bool) -> None:
        segments = [Segment(self._kv[name], start, end) for name, start, end in spans]
        tokens = self._link.from_leader(mx.zeros(sum(end - start for _, start, end in spans), mx.uint32, stream=mx.cpu))
        self._link.expect_progress(tokens.size)
        # It must run exactly the layers that rank 0 runs, or their sums would not pair up.
        if samples:
            mx.eval(self._runner.hidden_states(tokens, segments))
        else:
            self._runner.forward(tokens, segments, [])
            mx.synchronize()
