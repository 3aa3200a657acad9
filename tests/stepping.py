"""An engine whose worker is stepped by the test, on the test's own thread."""

from dataclasses import replace
from unittest import mock

import mlx_engine
from mlx_engine import loader
from mlx_engine.drafter import Drafter
from mlx_engine.engine import Engine
from mlx_engine.worker import Worker


class SteppedThread:
    def __init__(self, build):
        self.parts = build()
        self.worker = Worker(self.parts)
        self.layout = self.worker.layout
        self.submit = self.worker.add

    def cancel(self, generation):
        self.worker.end(generation, "cancelled")

    def stats(self):
        return self.worker.published[0]

    def close(self):
        pass


def load_stepped(folder, **settings):
    with mock.patch.object(loader, "WorkerThread", SteppedThread):
        engine = mlx_engine.load(folder, **settings)
    return engine, engine._thread.worker


def restart(engine, limits, speculate=False):
    """A new worker, with other limits, on weights that are already loaded."""
    old = engine._thread.parts
    drafter = Drafter(old.drafter._model) if speculate else None
    thread = SteppedThread(lambda: replace(old, limits=replace(old.limits, **limits), drafter=drafter))
    return Engine(engine.model, engine.tokenizer, thread, finds_branches=True), thread.worker


def check_accounting(worker):
    scheduler = worker.scheduler
    live = sum(sequence.kv.nbytes for sequence in scheduler.running)
    cached = sum(prefix.kv.nbytes for prefix in scheduler.prefixes)
    assert (scheduler.live_bytes, scheduler.prefixes.size) == (live, cached)
    assert live + cached <= scheduler.peak_bytes <= worker.published[0].kv_budget
    assert all(sequence.kv is None for sequence in scheduler.waiting)


def run_to_idle(worker, most_steps=20_000):
    for _ in range(most_steps):
        if worker.is_idle:
            assert worker.published[0].kv_live_bytes == 0
            return
        worker.step()
        check_accounting(worker)
    raise AssertionError("The worker never became idle.")
