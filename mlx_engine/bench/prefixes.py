"""Rows with prompts that share a prefix."""

import time
from collections.abc import Iterator
from pathlib import Path

from mlx_engine.bench.contest import Arena
from mlx_engine.bench.prompts import PROSE, filler
from mlx_engine.bench.results import Result
from mlx_engine.bench.shapes import NARROW_GEMMA, NARROW_QWEN3_5
from mlx_engine.bench.synthetic import write_byte_tokenizer, write_random_model
from mlx_engine.engine import Engine, load

_SYSTEM_TOKENS = 2000


def second_question(arena: Arena) -> Iterator[Result]:
    for folder, label in _models(arena)[:2]:
        with load(folder) as engine:
            cold, *warm = (_first_token(engine, n) for n in range(1 + arena.repeats))
            name = f"second question on {_length(engine)} tokens, {label}"
        yield Result(name, "times sooner", [cold / each for each in warm], at_least=10)


def restart(arena: Arena) -> Iterator[Result]:
    """Each question is new, and goes to a new engine. The system may still have the files in its own cache."""
    for folder, label in _models(arena):
        times = []
        for number in range(1 + arena.repeats):
            with load(folder, cache_dir=arena.scratch / "cache") as engine:
                times.append(_first_token(engine, number))
                name = f"after a restart, on {_length(engine)} tokens, {label}"
        yield Result(name, "times sooner", [times[0] / each for each in times[1:]], at_least=20)


def _models(arena: Arena) -> list[tuple[Path, str]]:
    models = [(arena.folder, arena.name.rpartition("/")[2])]
    for config, label in ((NARROW_GEMMA, "Gemma 3-shaped, window 512"), (NARROW_QWEN3_5, "Qwen 3.5-shaped")):
        write_random_model(folder := arena.scratch / f"narrow-{config['model_type']}", config)
        write_byte_tokenizer(folder, 512)
        models.append((folder, label))
    return models


def _length(engine: Engine) -> int:
    return min(_SYSTEM_TOKENS, engine.max_length // 2)


def _first_token(engine: Engine, number: int) -> float:
    engine.complete([5, 6, 7], max_tokens=3).wait()  # kernels compile on first use
    system = {"role": "system", "content": engine.tokenizer.decode(filler(engine.tokenizer, _length(engine), 0)[1:])}
    question = {"role": "user", "content": f"{number}. {PROSE[number % len(PROSE)]}"}
    started = time.perf_counter()
    response = engine.chat([system, question], max_tokens=4)
    response.wait(first_chunk=True)
    elapsed = time.perf_counter() - started
    response.wait()
    return elapsed
