"""Rows for the types that run in other ways: with recurrent layers, and borrowed from mlx-lm."""

from collections.abc import Iterator

from mlx_engine.bench import batched, single
from mlx_engine.bench.contest import GREEDY, Arena, Contest, fetch
from mlx_engine.bench.prompts import PROSE, take
from mlx_engine.bench.results import Result
from mlx_engine.bench.shapes import HOST_BOUND_BORROWED, HOST_BOUND_QWEN3_5

_SMALL_BORROWED = "openai-community/gpt2"


def recurrent(arena: Arena) -> Iterator[Result]:
    contest = arena.with_random_weights(HOST_BOUND_QWEN3_5)
    for lengths in ("equal", "mixed"):
        yield batched.race_at(contest, "host-bound qwen3_5", 8, lengths, "greedy", arena.repeats, at_least=1)


def borrowed(arena: Arena) -> Iterator[Result]:
    for config in HOST_BOUND_BORROWED:
        runs = single.race_without_drafts(arena.with_random_weights(config), GREEDY, arena.repeats)
        yield single.rates(f"host-bound {config['model_type']} (borrowed), one request", *runs, single.LEVEL)
    contest = Contest(fetch(_SMALL_BORROWED), arena.device, arena.closing)
    prompts = [contest.engine.tokenizer.encode(text) for text in take(PROSE, 2 * arena.repeats)]
    yield single.rates(f"decode, prose, {_SMALL_BORROWED} (borrowed)", *single.race(contest, prompts, 40), single.LEVEL)
