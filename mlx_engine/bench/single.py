"""Rows with one request at a time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from mlx_engine.bench.contest import SAMPLINGS, Arena, Contest, Run, their_sampler
from mlx_engine.bench.counting import count_graph_nodes
from mlx_engine.bench.overheads import memory_bandwidth
from mlx_engine.bench.prompts import PROSE, filler, take
from mlx_engine.bench.results import Result, interleave

LEVEL = 0.97  # level with the baseline, allowing for noise


def decode(arena: Arena) -> Iterator[Result]:
    bandwidth = memory_bandwidth()
    for contest in arena.precisions:
        prompts = [
            contest.engine.tokenizer.encode_chat(text) for text in take(PROSE, (1 + arena.is_full) * arena.repeats)
        ]
        ours, theirs = race(contest, prompts, 16 if contest.is_quantised and not arena.device.is_gpu else 40)
        yield rates(f"decode, prose, {contest.label}", ours, theirs, LEVEL)
        shares = [
            100 * run.decode_rate * contest.engine.stats().weight_bytes / bandwidth for run in ours if run.tokens[1:]
        ]
        yield Result(f"decode, share of the limit at {bandwidth / 1e9:.0f} GB/s, {contest.label}", "%", shares)
        yield _peaks(f"decode, peak memory, {contest.label}", ours, theirs, 1.1)


def prefill(arena: Arena) -> Iterator[Result]:
    for contest in arena.precisions:
        # The CPU's quantised kernels read about ten tokens a second.
        length = 64 if contest.is_quantised and not arena.device.is_gpu else 2048
        length = min(length, contest.engine.max_length - 1)
        prompts = [filler(contest.engine.tokenizer, length, seed) for seed in range(arena.repeats)]
        ours, theirs = race(contest, prompts, 1)
        name = f"prefill of {length}, {contest.label}"
        speeds = ([length / run.first_token_seconds for run in side] for side in (ours, theirs))
        yield Result(name, "tokens/s", next(speeds), next(speeds), at_least=1 if arena.shape else LEVEL)
        yield _peaks(f"{name}, peak memory", ours, theirs, 1)


def random_weights(arena: Arena) -> Iterator[Result]:
    contest, name = arena.random, arena.shape or "host-bound"
    no_eos = dict.fromkeys(contest.engine.model.eos_ids, -100)
    for label, sampling in SAMPLINGS.items():
        ours, theirs = race_without_drafts(contest, sampling, arena.repeats)
        yield rates(f"{name}, one request, {label}", ours, theirs, 1 if arena.shape else 1.6)
    # Twenty passes each: mlx-lm runs one more than it has tokens.
    our_nodes = count_graph_nodes(lambda: contest.plain.complete([5], max_tokens=20, logit_bias=no_eos).wait())
    their_nodes = count_graph_nodes(lambda: contest.theirs([5], 19, stops=False))
    yield Result(f"{name}, graph nodes", "a token", [our_nodes / 20], [their_nodes / 20], at_most=1.1)


def race_without_drafts(contest: Contest, sampling: dict[str, Any], repeats: int) -> tuple[list[Run], list[Run]]:
    no_eos = dict.fromkeys(contest.engine.model.eos_ids, -100)
    return interleave(
        partial(contest.ours, count=60, drafts=False, logit_bias=no_eos, **sampling),
        partial(contest.theirs, count=60, stops=False, sampler=their_sampler(sampling)),
        [filler(contest.engine.tokenizer, 16, seed) for seed in range(2 * repeats)],
    )


def race(contest: Contest, prompts: list[list[int]], count: int, **options: Any) -> tuple[list[Run], list[Run]]:
    return interleave(
        lambda prompt: contest.ours(prompt, count, **options),
        lambda prompt: contest.theirs(prompt, count),
        prompts,
    )


def rates(name: str, ours: list[Run], theirs: list[Run], at_least: float | None) -> Result:
    # A reply of one token has no rate.
    pairs = [pair for pair in zip(ours, theirs, strict=True) if min(len(run.tokens) for run in pair) > 1]
    return Result(name, "tokens/s", [a.decode_rate for a, _ in pairs], [b.decode_rate for _, b in pairs], at_least)


def _peaks(name: str, ours: list[Run], theirs: list[Run], at_most: float) -> Result:
    peaks = [[run.peak_bytes / 1e6 for run in side] for side in (ours, theirs)]
    return Result(name, "MB", peaks[0], peaks[1], at_most=at_most)
