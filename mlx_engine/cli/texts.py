"""`mlx-engine score` and `mlx-engine embed`, which read a file of text."""

import json
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mlx_engine.cli.batch.lines import TABLES, Input
from mlx_engine.cli.flags import load, with_adapter
from mlx_engine.cli.live import LiveView
from mlx_engine.cli.terminal import note
from mlx_engine.errors import EngineError, InvalidRequestError
from mlx_engine.request import check_number
from mlx_engine.response.pending import Pending
from mlx_engine.settings import Settings

T = TypeVar("T")
_MOST_SCORED = 2**23  # characters. Encoding takes over 100 bytes of memory for each.
_WINDOW, _QUEUED = 2048, 64


def score(source: Path, loading: Settings, adapter: str | None, window: int | None, as_json: bool) -> None:
    if len(text := _read(source)) > _MOST_SCORED:
        raise InvalidRequestError(f"The text has over {_MOST_SCORED:,} characters. Score it in parts.")
    with load(loading) as engine:
        options, longest = with_adapter(engine, adapter), engine.max_length
        window = min(_WINDOW, longest) if window is None else check_number("--window", window, int, 2, longest)
        bos = engine.tokenizer.encode_raw("")
        if len(ids := bos + engine.tokenizer.encode(text)) < 2:
            raise InvalidRequestError("There is too little text to score.")
        starts = range(1, len(ids), window - 1)
        queued = (engine.queue.score(bos or [ids[at - 1]], [ids[at : at + window - 1]], **options) for at in starts)
        with LiveView(engine, len(starts)) as view:
            logprob = sum(scores[0].logprob for scores in _in_order(queued, view))
    count = len(ids) - 1
    figures = {"tokens": count, "window": window, "logprob": logprob, "perplexity": math.exp(-logprob / count)}
    print(json.dumps(figures) if as_json else f"Perplexity {figures['perplexity']:.4f} over {count:,} tokens")


def embed(
    source: Path, column: str | None, output: Path | None, loading: Settings, adapter: str | None, **options: Any
) -> None:
    if output and (output.suffix != ".npy" or not output.parent.is_dir()):
        raise InvalidRequestError("--output is a .npy file, in a folder that exists. Without it, JSONL goes to stdout.")
    lines = _texts_in(source, column)
    with load(loading) as engine:
        options |= with_adapter(engine, adapter)
        rows = [engine.embed([], **options)]
        for number, text in lines.items():  # first, so that a bad line near the end costs no work
            try:
                engine.queue.prompts_to_embed([text], options["prompt_name"], options["truncate"])
            except EngineError as error:
                raise InvalidRequestError(str(error).replace("texts[0]", f"Line {number}")) from None
        queued = (engine.queue.embed([text], **options) for text in lines.values())
        with LiveView(engine, len(lines), is_silent=not output and sys.stdout.isatty()) as view:
            for number, vectors in zip(lines, _in_order(queued, view), strict=True):
                if output:
                    rows.append(vectors)
                else:
                    print(json.dumps({"line": number, "text": lines[number], "embedding": vectors[0].tolist()}))
    if output:
        np.save(output, np.concatenate(rows))
        note(f"{len(lines):,} rows in {output}, one for each line that is not blank.")


def _read(source: Path) -> str:
    return sys.stdin.read() if str(source) == "-" else source.read_text("utf-8-sig")


def _texts_in(source: Path, column: str | None) -> dict[int, str]:
    """By the numbers of their lines or rows."""
    if source.suffix.lower() not in TABLES and column is None:
        return {number: line for number, line in enumerate(_read(source).split("\n"), 1) if line.strip()}
    if source.suffix.lower() not in TABLES:
        raise InvalidRequestError("--column is for a file whose name ends in .csv or .tsv.")
    table = Input(source, str(source))
    if column is None or column not in table.columns:
        raise InvalidRequestError(f"Name a --column. There are: {', '.join(table.columns)}.")
    for line in (line for line in table if line.problem):
        raise InvalidRequestError(f"Row {line.number}: {line.problem}")
    return {line.number: line.fields[column] for line in table}


def _in_order(queued: Iterable[Pending[T]], view: LiveView) -> Iterator[T]:
    """Keeps only a few in the queue, however many there are."""
    waiting = deque(islice(rest := iter(queued), _QUEUED))
    while waiting:
        yield waiting.popleft().result()
        view.done += 1
        waiting.extend(islice(rest, 1))
