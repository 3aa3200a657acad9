"""Rows with quantised KV."""

from collections.abc import Iterator
from functools import partial

from mlx_engine.bench.contest import Arena, run_ours
from mlx_engine.bench.prompts import filler
from mlx_engine.bench.results import Result, interleave
from mlx_engine.bench.single import LEVEL, rates
from mlx_engine.engine import load

_PROMPT_TOKENS, _REPLY_TOKENS = 1024, 24


def quantised_decode(arena: Arena) -> Iterator[Result]:
    contest = arena.stored
    length = min(_PROMPT_TOKENS, contest.engine.max_length // 2)
    no_eos = dict.fromkeys(contest.engine.model.eos_ids, -100)
    for bits in (8, 4):
        with load(contest.folder, kv_bits=bits, speculate=False, prefix_cache=False) as engine:
            engine.complete([5, 6, 7], max_tokens=3).wait()
            runs = interleave(
                partial(run_ours, engine, count=_REPLY_TOKENS, logit_bias=no_eos),
                partial(contest.theirs, count=_REPLY_TOKENS, stops=False, kv_bits=bits, quantized_kv_start=0),
                [filler(engine.tokenizer, length, seed) for seed in range(arena.repeats)],
            )
        yield rates(f"decode after {length} tokens, KV at {bits} bits, {contest.label}", *runs, LEVEL)
