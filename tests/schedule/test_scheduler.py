import random

import pytest

from mlx_engine.schedule import scheduler
from mlx_engine.schedule.memory import Allowance
from tests.schedule.harness import BORROWED, FULL, MIXED, RECURRENT, WINDOW, Harness


def test_decodes_come_first_and_prompts_share_what_is_left():
    harness = Harness()
    sequences = [harness.add([0] * length, 9) for length in (3, 20, 5)]
    passes = [harness.step() for _ in range(3)]
    assert [[each.get(sequence) for sequence in sequences] for each in passes] == [[3, 13, None], [1, 7, 5], [1, 1, 1]]


def test_a_short_prompt_starts_in_the_next_chunk_and_the_long_one_still_advances():
    harness = Harness(chunk=64, prefix_cache=True)
    long = harness.add([1] * 3500, 1)
    harness.step()
    twin, shorts = harness.add([1] * 3500 + [2], 1), [harness.add([n] * 20, 1) for n in range(2, 30)]
    assert harness.step()[shorts[0]] == 20
    while shorts[-1] not in harness.finished:
        assert harness.step()[long] >= 32
    harness.drain()
    assert twin.cached_tokens == 3500


def test_a_reply_gets_several_tokens_for_each_chunk_of_a_long_prompt():
    harness = Harness(chunk=64)
    long, reply = harness.add([1] * 3500, 1), harness.add([2], 28)
    passes = [harness.step() for _ in range(28)]
    assert harness.finished == [reply]
    assert [index for index, each in enumerate(passes) if long in each] == [0, 9, 18, 27]


def test_a_short_prompt_passes_a_medium_one_that_is_passing_a_long_one():
    harness = Harness(chunk=64)
    harness.add([1] * 3500, 1), harness.add([2] * 1700, 1)
    harness.step()
    short = harness.add([3] * 10, 1)
    assert harness.step()[short] == 10


def test_a_large_resting_reply_gets_its_turn_again(monkeypatch):
    monkeypatch.setattr(scheduler, "TURN", 10)
    harness = Harness(budget=1000, chunk=512, max_running=1)
    large, _, short = harness.add([1] * 400, 14), harness.add([2], 500), harness.add([3], 2)
    for _ in range(40):
        harness.step()
    assert set(harness.finished) == {large, short}


def test_a_long_conversation_with_a_short_new_turn_counts_as_short():
    harness = Harness(chunk=64, prefix_cache=True)
    harness.run([2] * 3000)
    harness.add([1] * 1000, 1)
    harness.step()
    turn = harness.add([2] * 3000 + [3] * 9, 1)
    assert harness.step()[turn] == 9


def test_prompts_of_about_one_length_are_read_in_order():
    harness = Harness()
    sequences = [harness.add([n] * (100 - n), 1) for n in range(3)]
    assert harness.step() == {sequences[0]: 16}
    harness.drain()
    assert harness.finished == sequences


def test_a_small_request_does_not_take_the_memory_that_a_large_one_waits_for():
    harness = Harness(budget=40, chunk=64)
    sequences = [harness.add([0] * length, 2) for length in (20, 30, 1)]
    harness.step()
    assert harness.scheduler.running == sequences[:1]


@pytest.mark.parametrize("endless", [4, 5, 13])
def test_endless_replies_take_turns_with_a_newcomer_and_with_each_other(monkeypatch, endless):
    monkeypatch.setattr(scheduler, "TURN", 10)
    harness = Harness(max_running=4)
    replies = [harness.add([n], 10_000) for n in range(endless)]
    for _ in range(200):
        harness.step()
    newcomer = harness.add([99], 3)
    for _ in range(14):
        harness.step()
    assert harness.finished == [newcomer]
    lengths = [reply.length for reply in replies]
    assert min(lengths) > 0.6 * max(lengths)
    assert harness.scheduler.preemptions == 0


@pytest.mark.parametrize("budget", [100_000, 1500])
def test_taking_turns_costs_a_large_batch_no_work(monkeypatch, budget):
    def work(turn):
        monkeypatch.setattr(scheduler, "TURN", turn)
        harness, rng = Harness(budget=budget), random.Random(0)
        for n in range(150):
            harness.add([n] * 10, rng.randint(5, 120))
        harness.drain()
        return harness.computed, harness.passes

    (computed, passes), (computed_in_order, passes_in_order) = work(25), work(10**6)
    assert computed == computed_in_order
    assert passes <= 1.01 * passes_in_order


def test_cached_prefixes_go_before_anyone_is_preempted():
    harness = Harness(budget=40, prefix_cache=True)
    harness.run([7] * 25)
    assert harness.prefixes.size == 25
    harness.add([1], 19), harness.add([2], 19)
    harness.drain()
    assert harness.scheduler.preemptions == 0
    assert all(segment.tokens[0] != 7 for segment in harness.prefixes)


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


def test_when_the_allowance_is_taken_away_all_is_freed_and_later_computed_again():
    harness = Harness(prefix_cache=True)
    harness.run([7] * 9)
    sequence, usual = harness.add([1], 9), harness.allowance
    harness.step()
    harness.allowance = Allowance(0, 0, 0)
    assert (harness.step(), harness.buffers) == ({}, {})
    harness.allowance = usual
    harness.drain()
    assert sequence.length == 10


def test_replies_of_about_one_length_share_a_buffer_and_a_long_one_pads_none():
    harness = Harness(chunk=1000)
    for length in (500, 9, 10, 13):
        harness.add([length] * length, 3)
    harness.step(), harness.step()
    assert sorted((buffer.seats, buffer.capacity) for buffer in harness.buffers) == [(1, 504), (3, 16)]


def test_a_reply_that_leaves_a_shared_buffer_has_nobody_copied():
    harness = Harness(chunk=1000)
    for n in range(9):
        harness.add([n] * 69, 3 if n == 0 else 50)
    first = harness.scheduler.oldest
    while first not in harness.finished:
        harness.step()
    before = harness.fills
    harness.step()
    assert harness.fills - before == 1  # the newcomer's own buffer, for its prompt


def test_a_window_layer_stops_growing():
    assert MIXED.least_size(4000) - MIXED.least_size(400) == 3600


@pytest.mark.parametrize(
    "layout", [FULL, MIXED, WINDOW, RECURRENT, BORROWED], ids=["full", "mixed", "window", "recurrent", "borrowed"]
)
def test_under_random_load_everything_finishes_on_the_right_kv_without_thrashing(monkeypatch, layout):
    for seed in range(60):
        rng = random.Random(seed)
        monkeypatch.setattr(scheduler, "TURN", rng.choice([5, 256]))
        budget = layout.least_size(rng.choice([60, 100, 400])) * rng.choice([1, 1, 3, 20])
        harness = Harness(layout, budget, rng.choice([1, 5, 64]), rng.choice([2, 16]), True, rng.choice([50, 10**9]))
        sequences = []
        for _ in range(25):
            start = list(rng.choice(sequences).tokens[:40]) if sequences and rng.random() < 0.3 else [9] * 40
            prompt = start[: rng.randint(0, 40)] + rng.choices(range(3), k=rng.randint(1, 20))
            sequences.append(harness.add(prompt, rng.randint(1, 50), turn_end=rng.choice([None, len(prompt) - 1])))
            for _ in range(rng.choice([0, 1, 30])):
                harness.step()
        harness.drain()
        assert (len(harness.finished), harness.scheduler.memory.live_bytes) == (25, 0)
        assert harness.computed < 2.5 * sum(sequence.length for sequence in sequences)
