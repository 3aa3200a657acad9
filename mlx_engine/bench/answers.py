"""Rows that count right answers under a schema, beside mlx-lm with llguidance's plain masks."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mlx_lm.generate import BatchGenerator

from mlx_engine.bench.answer_tasks import TASKS, Task
from mlx_engine.bench.contest import GREEDY, Arena, Contest, their_masks
from mlx_engine.bench.results import Result
from mlx_engine.engine import Engine
from mlx_engine.errors import GrammarError
from mlx_engine.grammar.lark import Lark
from mlx_engine.grammar.lark_matcher import LarkMatcher
from mlx_engine.grammar.tokens import TokenTable
from mlx_engine.response.response import Response

_MAX_TOKENS = 80
_TOOL = "record"

Grade = Literal["right", "loud", "silent"]
Answer = dict[str, Any] | None  # None for an error, or a reply that was cut short


@dataclass(frozen=True)
class _Plain:
    """A request as mlx-lm gets it."""

    prompt: list[int]
    lark: str  # with llguidance's own reading of the schema, and its default white space


def answers(arena: Arena) -> Iterator[Result]:
    contest = arena.stored
    calling = contest.engine.tokenizer.prompter.dialect.calling
    for as_call in (False, True):
        if as_call and '"NAME"' not in calling.head:
            logging.getLogger("mlx_engine").warning("Skipped the calls, which this model does not write as JSON.")
            continue
        ours = grades(TASKS, our_answers(contest.engine, TASKS, as_call))
        theirs = grades(TASKS, their_answers(contest, TASKS, as_call))
        name = f"{len(TASKS)} answers as {'tool calls' if as_call else 'schemas'}"
        yield Result(f"{name}, right", "answers", [ours["right"]], [theirs["right"]], at_least=1)
        yield Result(f"{name}, silently wrong", "answers", [ours["silent"]], [theirs["silent"]], at_most=0.334)
        yield Result(f"{name}, loud", "answers", [ours["loud"]])
        yield Result(f"{name}, loud in mlx-lm", "answers", [theirs["loud"]])


def grades(tasks: Sequence[Task], given: Sequence[Answer]) -> Counter[Grade]:
    """An error is right where the schema can hold no right value."""
    counts: Counter[Grade] = Counter()
    for task, answer in zip(tasks, given, strict=True):
        if answer == task.answer:
            counts["right"] += 1
        else:
            counts["loud" if answer is None else "silent"] += 1
    return counts


def our_answers(engine: Engine, tasks: Sequence[Task], as_call: bool) -> list[Answer]:
    def ask(task: Task) -> Response:
        constraint = {"parallel_tool_calls": False} if as_call else {"schema": task.schema}
        options: dict[str, Any] = {**_prompt_options(engine, task, as_call), **constraint, **GREEDY}
        return engine.chat(task.prompt, max_tokens=_MAX_TOKENS, **options)

    def answer(response: Response) -> Answer:
        try:
            return next((call.arguments for call in response.tool_calls), None) if as_call else response.parsed
        except GrammarError:
            return None

    return list(map(answer, [ask(task) for task in tasks]))


def their_answers(contest: Contest, tasks: Sequence[Task], as_call: bool) -> list[Answer]:
    engine = contest.engine
    table = TokenTable.of_model(engine.tokenizer, engine.model.rows, engine.model.eos_ids)
    requests = [_plain_request(engine, task, as_call) for task in tasks]
    generator = BatchGenerator(contest.model, stop_tokens=[[token] for token in table.eos_ids])
    uids = generator.insert(
        [request.prompt for request in requests],
        max_tokens=[_MAX_TOKENS] * len(requests),
        logits_processors=[[their_masks(LarkMatcher(Lark(request.lark), table))] for request in requests],
    )
    texts = dict.fromkeys(uids, b"")
    while responses := generator.next_generated():
        for response in responses:
            texts[response.uid] += table.text(response.token)
    generator.close()
    return [_parsed(text.decode(errors="replace")) for text in texts.values()]


def _prompt_options(engine: Engine, task: Task, as_call: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"thinking": False} if engine.tokenizer.prompter.dialect.can_think else {}
    if as_call:
        function = {"name": _TOOL, "description": "Records the details.", "parameters": task.schema}
        options |= {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    return options


def _plain_request(engine: Engine, task: Task, as_call: bool) -> _Plain:
    """It has our prompt. A call is written for the model as far as its arguments."""
    prompt = engine.encode_chat(task.prompt, **_prompt_options(engine, task, as_call))
    rule = f"%json {json.dumps(task.schema)}"
    if not as_call:
        return _Plain(prompt, f"start: {rule}")
    dialect, tokenizer = engine.tokenizer.prompter.dialect, engine.tokenizer
    opening, head = dialect.calling.opening, dialect.calling.head.replace("NAME", _TOOL).rstrip()
    if opening in dialect.tokens:
        start = [tokenizer.token_to_id(opening), *tokenizer.encode_exactly(head)]
    else:
        start = tokenizer.encode_exactly(opening + head)
    return _Plain([*prompt, *start], f'start: " "? value\nvalue: {rule}')


def _parsed(text: str) -> Answer:
    try:
        return dict(json.loads(text))
    except ValueError:
        return None
