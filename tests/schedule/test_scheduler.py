"""The scheduler alone, over KV that only remembers which tokens it holds."""

import copy
import random

import pytest

from mlx_engine.request import Options, Prompt, Request
from mlx_engine.schedule.layout import Extent, KVLayout
from mlx_engine.schedule.prefixes import MAX_ENTRIES
from mlx_engine.schedule.scheduler import Limits, Scheduler
from mlx_engine.schedule.sequence import Sequence

FULL = KVLayout(full_bytes=1, block=4)
MIXED = KVLayout(full_bytes=1, window_bytes=3, window=8, block=4)


class FakeKV:
    def __init__(self):
        self.extent, self.full, self.window = Extent(), [], {}

    def share(self):
        return copy.deepcopy(self)

    def resize(self, extent, filled):
        self.extent, self.full = extent, self.full[:filled]
        self.window = {at: token for at, token in self.window.items() if extent.window_start <= at < filled}


class Harness:
    def __init__(self, layout=FULL, budget=10_000, chunk=16, max_running=8, prefix_cache=False):
        self.layout, self.budget = layout, budget
        self.scheduler = Scheduler(layout, Limits(budget, max_running, prefix_cache, lambda _: chunk), FakeKV)
        self.finished, self.computed = [], 0

    def add(self, prompt, reply):
        limit = min(len(prompt) + reply, 1 + self.layout.longest(self.budget, 10_000))
        sequence = Sequence(Request(Prompt(prompt), Options(), limit))
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        slots = self.scheduler.plan()
        assert slots
        assert self.scheduler.live_bytes + self.scheduler.prefixes.size <= self.budget
        for slot in slots:
            self.compute(slot.sequence, slot.start, slot.end)
            if slot.samples:
                slot.sequence.tokens.append(sum(slot.sequence.tokens) % 3)
                if slot.sequence.length == slot.sequence.request.max_length:
                    self.scheduler.remove(slot.sequence)
                    self.finished.append(slot.sequence)
        return [slot.end - slot.start for slot in slots]

    def compute(self, sequence, start, end):
        kv, tokens = sequence.kv, list(sequence.tokens)
        assert kv.full == tokens[:start]
        assert end <= kv.extent.full_capacity
        if self.layout.window:
            assert all(kv.window[at] == tokens[at] for at in range(max(0, start - 7), start))
            assert end <= kv.extent.window_start + kv.extent.window_capacity
        kv.full = tokens[:end]
        kv.window |= {at: tokens[at] for at in range(start, end)}
        self.computed += end - start
        sequence.computed = end

    def drain(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()


def test_decodes_come_first_and_prompts_share_what_is_left():
    harness = Harness()
    for length in (3, 20, 5):
        harness.add([0] * length, 9)
    assert [harness.step() for _ in range(3)] == [[3, 13], [1, 7, 5], [1, 1, 1]]


def test_a_small_request_does_not_overtake_a_large_one():
    harness = Harness(budget=40)
    sequences = [harness.add([0] * length, 2) for length in (20, 30, 1)]
    assert harness.step() == [16]
    harness.step()
    assert harness.scheduler.running == sequences[:1]


def test_cached_prefixes_go_before_anyone_is_preempted():
    harness = Harness(budget=40, prefix_cache=True)
    harness.add([7] * 25, 1)
    harness.drain()
    assert harness.scheduler.prefixes.size == 28
    harness.add([1], 19), harness.add([2], 19)
    harness.drain()
    assert harness.scheduler.preemptions == 0
    assert all(prefix.tokens[0] != 7 for prefix in harness.scheduler.prefixes)


def test_the_newest_is_preempted_once_and_keeps_its_place():
    harness = Harness(budget=40)
    sequences = [harness.add([n], 35) for n in range(2)]
    while not harness.scheduler.preemptions:
        harness.step()
    sequences.append(harness.add([2], 35))
    assert (harness.scheduler.running, list(harness.scheduler.waiting)) == (sequences[:1], sequences[1:])
    harness.drain()
    assert harness.finished == sequences
    assert harness.scheduler.preemptions <= 2


def test_a_prefix_is_reused_even_when_the_budget_holds_only_one_copy():
    harness = Harness(budget=40, prefix_cache=True)
    harness.add([7] * 30, 1)
    harness.drain()
    again = harness.add([7] * 30 + [8], 1)
    harness.drain()
    assert again.cached_tokens == 30


def test_sharing_a_first_token_does_not_keep_a_stale_prefix_alive():
    harness = Harness(budget=9 * 20, prefix_cache=True)
    for n in (*range(13), 7):
        last = harness.add([99] + [n] * 19, 1)
        harness.drain()
    assert last.cached_tokens == 19


def test_the_number_of_cached_prefixes_is_bounded():
    harness = Harness(prefix_cache=True)
    for n in range(MAX_ENTRIES + 20):
        harness.add([n], 1)
    harness.drain()
    assert len(list(harness.scheduler.prefixes)) == MAX_ENTRIES


def test_a_window_layer_stops_growing():
    assert MIXED.least_size(4000) - MIXED.least_size(400) == 3600


@pytest.mark.parametrize("layout", [FULL, MIXED, KVLayout(0, 2, 8, 4)], ids=["full", "mixed", "window"])
def test_under_random_load_everything_finishes_on_the_right_kv_without_thrashing(layout):
    for seed in range(60):
        rng = random.Random(seed)
        budget = layout.least_size(rng.choice([60, 100, 400])) * rng.choice([1, 1, 3])
        harness = Harness(layout, budget, rng.choice([1, 5, 64]), rng.choice([2, 16]), prefix_cache=True)
        sequences = []
        for _ in range(25):
            prompt = [9] * rng.randint(0, 40) + rng.choices(range(3), k=rng.randint(1, 20))
            sequences.append(harness.add(prompt, rng.randint(1, 50)))
            if rng.random() < 0.5:
                harness.step()
        harness.drain()
        assert (len(harness.finished), harness.scheduler.live_bytes) == (25, 0)
        assert harness.computed < 2.5 * sum(sequence.length for sequence in sequences)
