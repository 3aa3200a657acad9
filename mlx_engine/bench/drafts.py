"""Rows in which drafts can save passes."""

import json
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from mlx_engine.bench.contest import Arena, Run
from mlx_engine.bench.prompts import EDITS, LETTERS, PERSON, take
from mlx_engine.bench.results import Result, interleave
from mlx_engine.bench.single import LEVEL, race, rates
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.grammar.matcher import Matcher, TokenTable


def editing(arena: Arena) -> Iterator[Result]:
    for contest in arena.precisions:
        # On the CPU a quantised pass costs in proportion to its width, so drafts can only break even.
        cannot_pay = contest.is_quantised and not arena.device.is_gpu
        texts = take(EDITS, arena.repeats if cannot_pay else max(arena.repeats, len(EDITS)))
        prompts = [contest.engine.tokenizer.encode_chat(text) for text in texts]
        ours, theirs = race(contest, prompts, 40 if cannot_pay else 96)
        name = f"editing and quoting, {contest.label}"
        yield rates(name, ours, theirs, LEVEL if cannot_pay else 2)
        if not cannot_pay:
            yield _passes(name, ours, 0.4)


def extraction(arena: Arena) -> Iterator[Result]:
    contest = arena.stored
    engine, grammar = contest.engine, Grammar.json_schema(PERSON)
    constraint = grammar.compile(TokenTable.of_model(engine.tokenizer, engine.model.rows, engine.model.eos_ids))
    request = f"Extract the person's details as JSON with the keys {json.dumps(PERSON['required'])}."
    prompts = [engine.tokenizer.encode_chat(f"{text}\n\n{request}") for text in take(LETTERS, max(arena.repeats, 4))]
    ours, theirs = interleave(
        lambda prompt: contest.ours(prompt, 128, grammar=grammar),
        lambda prompt: contest.theirs(prompt, 128, logits_processors=[_logits_processor(constraint)]),
        prompts,
    )
    name = f"JSON extraction, {contest.label}"
    yield rates(name, ours, theirs, 2)
    yield _passes(name, ours, 0.45)


def _logits_processor(constraint: Matcher) -> Callable[[mx.array, mx.array], mx.array]:
    """The same llguidance masks as ours, in the form that mlx-lm takes."""
    matcher, calls = constraint.fork(), 0

    def process(tokens: mx.array, logits: mx.array) -> mx.array:
        nonlocal calls
        calls += 1
        if calls > 1 and not matcher.is_finished():
            matcher.accept(int(tokens[-1]))
        return mx.where(mx.array(np.asarray(matcher.mask(), bool)), logits, -mx.inf)

    return process


def _passes(name: str, runs: list[Run], at_most: float) -> Result:
    return Result(f"{name}, passes", "a token", [run.passes / max(1, len(run.tokens)) for run in runs], at_most=at_most)
