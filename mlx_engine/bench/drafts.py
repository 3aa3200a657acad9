"""Rows in which drafts can save passes."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import mlx.core as mx
from mlx_lm.generate import speculative_generate_step

from mlx_engine.bench.contest import Arena, Run, fetch, run_ours, their_masks, their_model, watch
from mlx_engine.bench.prompts import PROSE, take
from mlx_engine.bench.results import Result, interleave
from mlx_engine.bench.single import LEVEL, race, rates
from mlx_engine.bench.tasks import EDITS, EXTRACTIONS, extraction_prompt
from mlx_engine.engine import load
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.grammar.tokens import TokenTable

_CPU_PAIR = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
_GPU_PAIR = ("mlx-community/Llama-3.2-3B-Instruct-4bit", "mlx-community/Llama-3.2-1B-Instruct-4bit")
_PROSE_TOKENS = 48
_THEIR_GUESSES = 3  # as in its own commands


def editing(arena: Arena) -> Iterator[Result]:
    for contest in arena.precisions:
        # On the CPU a quantised pass costs in proportion to its width, so drafts can only break even.
        cannot_pay = contest.is_quantised and not arena.device.is_gpu
        texts = take(EDITS, len(EDITS) if arena.is_full and not cannot_pay else 4)
        prompts = [contest.engine.tokenizer.encode_chat(text) for text in texts]
        ours, theirs = race(contest, prompts, 40 if cannot_pay else 96)
        name = f"editing and quoting, {contest.label}"
        whole = [[run.whole_rate for run in side] for side in (ours, theirs)]
        yield Result(f"{name}, request to last token", "tokens/s", whole[0], whole[1], LEVEL if cannot_pay else 3)
        if not cannot_pay:
            yield _passes(name, ours, 0.4)


def extraction(arena: Arena) -> Iterator[Result]:
    contest = arena.stored
    engine, cases = contest.engine, take(EXTRACTIONS, len(EXTRACTIONS) if arena.is_full else 4)
    table = TokenTable.of_model(engine.tokenizer, engine.model.rows, engine.model.eos_ids)

    def prepared(text: str, schema: dict[str, Any]) -> tuple[list[int], Grammar, Matcher]:
        grammar = Grammar.json_schema(schema)
        return engine.tokenizer.encode_chat(extraction_prompt(text, schema)), grammar, grammar.compile(table)

    ours, theirs = interleave(
        lambda case: contest.ours(case[0], 128, grammar=case[1]),
        lambda case: contest.theirs(case[0], 128, logits_processors=[their_masks(case[2])]),
        [prepared(*case) for case in cases],
    )
    name = f"JSON extraction, {contest.label}"
    yield rates(name, ours, theirs, 2.5)
    yield _passes(name, ours, 0.45)


def draft_model(arena: Arena) -> Iterator[Result]:
    """Only two copies of the large model are in memory at a time."""
    if arena.model and not arena.draft_model:
        logging.getLogger("mlx_engine").warning("Skipped; give --draft-model.")
        return
    usual = _GPU_PAIR if arena.device.is_gpu else _CPU_PAIR
    names = (arena.model or usual[0], arena.draft_model or usual[1])
    main, draft = map(fetch, names)
    name = "prose, {} with {} as its draft".format(*(each.rpartition("/")[2] for each in names))
    with load(main, draft_model=draft, prefix_cache=False) as engine:
        prompts = [engine.tokenizer.encode_chat(text) for text in take(PROSE, arena.repeats)]
        ours = partial(run_ours, engine, count=_PROSE_TOKENS)
        with load(main, prefix_cache=False) as plain:
            runs = interleave(ours, partial(run_ours, plain, count=_PROSE_TOKENS), prompts)
        yield rates(f"{name}, against ours with none", *runs, 1.3)
        models = [their_model(folder, arena.device)[0] for folder in (main, draft)]

        def tokens(prompt: list[int]) -> Iterator[int]:
            steps = speculative_generate_step(
                mx.array(prompt), *models, num_draft_tokens=_THEIR_GUESSES, max_tokens=_PROSE_TOKENS
            )
            return takewhile(lambda token: token not in engine.model.eos_ids, (token for token, *_ in steps))

        yield rates(name, *interleave(ours, lambda prompt: watch(partial(tokens, prompt), 0), prompts), 1)


def _passes(name: str, runs: list[Run], at_most: float) -> Result:
    return Result(f"{name}, passes", "a token", [run.passes / max(1, len(run.tokens)) for run in runs], at_most=at_most)
