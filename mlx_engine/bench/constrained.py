"""Rows about grammars."""

import json
import logging
import statistics
from collections.abc import Iterator

from mlx_engine.bench.contest import Arena
from mlx_engine.bench.prompts import JSON_GBNF, PEOPLE, PERSON, PROSE, take
from mlx_engine.bench.results import Result, interleave, seconds
from mlx_engine.bench.single import rates
from mlx_engine.bench.tasks import EXTRACTIONS, extraction_prompt
from mlx_engine.chat.tokenizer import Tokenizer
from mlx_engine.errors import ModelLoadError
from mlx_engine.grammar.grammar import Grammar
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.grammar.tokens import TokenTable


def masks(arena: Arena) -> Iterator[Result]:
    try:
        tokenizer = Tokenizer.load(arena.mask_tokenizer)
    except ModelLoadError as error:
        logging.getLogger("mlx_engine").warning("Skipped; give --mask-tokenizer a folder. %s", error)
        return
    table = TokenTable.of_model(tokenizer, len(tokenizer), tokenizer.eos_ids)
    documents = [json.dumps(dict(zip(PERSON["required"], row, strict=True)), ensure_ascii=False) for row in PEOPLE]
    replies = [tokenizer.encode_exactly(document) for document in documents]
    for name, grammar in (("JSON grammar", Grammar.gbnf(JSON_GBNF)), ("schema", Grammar.json_schema(PERSON))):
        # A new grammar for each run, since one that has been used has its masks ready.
        runs = [_mask_times(Grammar(grammar.source).compile(table), replies) for _ in range(arena.repeats)]
        label = f"mask at {len(tokenizer):,} tokens, {name}"
        yield Result(f"{label}, median", "ms", [statistics.median(run) for run in runs], at_most=0.2)
        p99 = [statistics.quantiles(run, n=100, method="inclusive")[98] for run in runs]
        yield Result(f"{label}, 99th percentile", "ms", p99, at_most=3)


def _mask_times(constraint: Matcher, replies: list[list[int]]) -> list[float]:
    times = []
    for reply in replies:
        matcher = constraint.fork()
        for token in reply:
            times.append(1000 * seconds(matcher.mask))
            matcher.accept(token)
    return times


def decode(arena: Arena) -> Iterator[Result]:
    """With no guesses on either side, so that only the cost of the constraint differs."""
    contest = arena.stored
    encode = contest.engine.tokenizer.encode_chat
    grammar = Grammar.gbnf('root ::= ([^{}] | "{" root "}")*')
    held, free = interleave(
        lambda prompt: contest.ours(prompt, 24, drafts=False, grammar=grammar),
        lambda prompt: contest.ours(prompt, 24, drafts=False),
        [encode(text) for text in take(PROSE, 2 * arena.repeats)],
    )
    yield rates(f"prose under GBNF against our unconstrained, {contest.label}", held, free, 0.95)
    # Here the mask changes with nearly every token, and numbers are held back.
    held, free = interleave(
        lambda case: contest.ours(case[0], 48, drafts=False, schema=case[1]),
        lambda case: contest.ours(case[0], 48, drafts=False),
        [(encode(extraction_prompt(text, schema)), schema) for text, schema in EXTRACTIONS],
    )
    yield rates(f"JSON under a schema against our unconstrained, {contest.label}", held, free, 0.95)
