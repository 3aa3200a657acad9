"""Rows with many requests at once."""

import copy
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache

from mlx_engine.bench.contest import GREEDY, SAMPLINGS, Arena, Contest, their_sampler
from mlx_engine.bench.prompts import filler, take
from mlx_engine.bench.results import Result, interleave
from mlx_engine.engine import Engine, load

_PROMPT_LENGTHS = (16, 96, 32, 8, 160, 24, 64, 48)
_REPLY_LENGTHS = (48, 32, 64, 40, 32, 56, 48, 64)
_EQUAL = (16, 60)
_CONVERSATION = 4000

Requests = list[tuple[list[int], int]]  # each prompt, and the length of its reply


@dataclass(frozen=True)
class BatchRun:
    tokens_per_second: float
    kv_bytes: int


def stored(arena: Arena) -> Iterator[Result]:
    contest, name = arena.stored, f"8 mixed requests, {arena.stored.label}"
    ours, theirs = _race(contest, _mixed(8), GREEDY, arena.repeats)
    yield from _rows(name, ours, theirs, speed=1.5, memory=1)
    if arena.is_full:  # once: it is slow, and varies little
        serial = _ours(contest.plain, _requests(contest, _mixed(8), 0), GREEDY, together=False).tokens_per_second
        yield Result(f"{name}, against ours one at a time", "tokens/s", _rates(ours), [serial] * len(ours), at_least=3)


def random_weights(arena: Arena) -> Iterator[Result]:
    for count, lengths, sampling in product((8, 32), ("equal", "mixed"), SAMPLINGS):
        target = 1.1 if count == 8 and not arena.shape else 1.0
        yield race_at(arena.random, arena.shape or "host-bound", count, lengths, sampling, arena.repeats, target)


def race_at(
    contest: Contest, name: str, count: int, lengths: str, sampling: str, repeats: int, at_least: float
) -> Result:
    sizes = _mixed(count) if lengths == "mixed" else [_EQUAL] * count
    ours, theirs = _race(contest, sizes, SAMPLINGS[sampling], repeats)
    return Result(f"{name}, {count} {lengths} requests, {sampling}", "tokens/s", _rates(ours), _rates(theirs), at_least)


def long_beside_short(arena: Arena) -> Iterator[Result]:
    """Both sides have read the conversation before, as they would have in its earlier turns."""
    contest = arena.stored
    conversation = filler(contest.engine.tokenizer, min(_CONVERSATION, contest.engine.max_length - 100), 99)
    cache = make_prompt_cache(contest.model)
    list(generate_step(mx.array(conversation), contest.model, max_tokens=0, prompt_cache=cache))
    conversation_length = cache[0].offset

    def theirs(seed: int) -> BatchRun:
        caches = [copy.deepcopy(cache), *(make_prompt_cache(contest.model) for _ in range(7))]
        run = _theirs(contest, _requests(contest, [(16, 32)] * 8, seed), GREEDY, caches)
        return replace(run, kv_bytes=run.kv_bytes + sum(layer.nbytes for layer in cache))  # as ours counts its cache

    with load(contest.folder, speculate=False) as engine:
        engine.complete(conversation, max_tokens=1).wait()

        def ours(seed: int) -> BatchRun:
            (turn, count), *others = _requests(contest, [(16, 32)] * 8, seed)
            return _ours(engine, [(conversation + turn, count), *others], GREEDY)

        runs = interleave(ours, theirs, range(arena.repeats))
    yield from _rows(f"a conversation of {conversation_length:,} beside 7 short ones", *runs, speed=1.5, memory=0.5)


def _mixed(count: int) -> list[tuple[int, int]]:
    return take(zip(_PROMPT_LENGTHS, _REPLY_LENGTHS, strict=True), count)


def _requests(contest: Contest, sizes: Sequence[tuple[int, int]], seed: int) -> Requests:
    tokenizer = contest.engine.tokenizer
    return [(filler(tokenizer, prompt, 100 * seed + n), reply) for n, (prompt, reply) in enumerate(sizes)]


def _race(
    contest: Contest, sizes: Sequence[tuple[int, int]], sampling: dict[str, Any], repeats: int
) -> tuple[list[BatchRun], list[BatchRun]]:
    cases = [_requests(contest, sizes, seed) for seed in range(repeats)]
    return interleave(
        lambda each: _ours(contest.plain, each, sampling), lambda each: _theirs(contest, each, sampling), cases
    )


def _rows(name: str, ours: list[BatchRun], theirs: list[BatchRun], speed: float, memory: float) -> Iterator[Result]:
    yield Result(name, "tokens/s", _rates(ours), _rates(theirs), at_least=speed)
    sizes = [[run.kv_bytes / 1e6 for run in side] for side in (ours, theirs)]
    yield Result(f"{name}, peak KV", "MB", sizes[0], sizes[1], at_most=memory)


def _rates(runs: list[BatchRun]) -> list[float]:
    return [run.tokens_per_second for run in runs]


def _ours(engine: Engine, requests: Requests, sampling: dict[str, Any], together: bool = True) -> BatchRun:
    # Both sides ignore EOS, so that they do the same work.
    no_eos = dict.fromkeys(engine.model.eos_ids, -100)
    started, responses = time.perf_counter(), []
    for prompt, count in requests:
        responses.append(engine.complete(prompt, max_tokens=count, logit_bias=no_eos, **sampling))
        if not together:
            responses[-1].wait()
    tokens = sum(len(response.token_ids) for response in responses)
    return BatchRun(tokens / (time.perf_counter() - started), engine.stats().kv_peak_bytes)


def _theirs(contest: Contest, requests: Requests, sampling: dict[str, Any], caches: Any = None) -> BatchRun:
    """The generator behind batch_generate, without its detokenising."""
    started, tokens, peak = time.perf_counter(), 0, 0
    generator = BatchGenerator(contest.model, sampler=their_sampler(sampling))
    generator.insert([prompt for prompt, _ in requests], [count for _, count in requests], caches)
    while responses := generator.next_generated():
        tokens += len(responses)
        peak = max(peak, generator.prompt_cache_nbytes)
    generator.close()
    return BatchRun(tokens / (time.perf_counter() - started), peak)
