"""`mlx-engine batch`: runs a JSONL file of requests and writes each result as it finishes."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from mlx_engine.cli.batch_input import Job, Line, Template, read_lines
from mlx_engine.cli.batch_output import Results
from mlx_engine.cli.flags import ConstraintFlags, ModelFlags, SamplingFlags, check_raw
from mlx_engine.cli.generate import check_constraint_met, describe
from mlx_engine.cli.terminal import note
from mlx_engine.errors import EngineError, InvalidRequestError
from mlx_engine.live import LiveView
from mlx_engine.response import Response

if TYPE_CHECKING:
    from mlx_engine.engine import Engine

_QUEUED_PER_RUNNING = 4  # enough to keep the engine full, however long the input is
_ERRORS_SHOWN = 5


def run(
    source: Path,
    output: Path,
    template: str | None,
    system: str | None,
    raw: bool,
    loading: ModelFlags,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
) -> None:
    if not source.is_file():
        raise InvalidRequestError(f"{source} is not a file. Give a JSONL file, with one request a line.")
    if output.exists() and output.samefile(source):
        raise InvalidRequestError("The output would overwrite the input. Choose another output file.")
    options = sampling.options() | constraint.options()
    check_raw(raw, system, options)
    identity = _identity(loading, sampling, constraint, template=template, system=system, raw=raw or None)
    job = Job(None if template is None else Template(template), system, raw, options, identity)
    failures = 0
    with contextlib.closing(Results(output)) as results:
        total = results.resume((line.number, job.fingerprint(line)) for line in read_lines(source))
        if results.finished:
            note(f"Resuming: {len(results.finished):,} of {total:,} lines are already in {output}.")
        if len(results.finished) < total:
            lines = (line for line in read_lines(source) if line.number not in results.finished)
            with loading.load() as engine, LiveView(engine, total, len(results.finished)) as view:
                for record in _records(engine, job, lines, _QUEUED_PER_RUNNING * loading.max_running):
                    results.write(record)
                    view.done += 1
                    failures += "error" in record
                    if "error" in record and failures <= _ERRORS_SHOWN:
                        note(record["error"])
    note(f"{total - failures:,} results and {failures:,} errors in {output}.")
    if failures:
        raise typer.Exit(1)


def _records(engine: "Engine", job: Job, lines: Iterator[Line], window: int) -> Iterator[dict[str, Any]]:
    """One record a line, in the order in which they finish."""
    pending: dict[Response, Line] = {}
    while True:
        if len(pending) < window and (line := next(lines, None)):
            try:
                pending[job.submit(engine, line)] = line
            except EngineError as error:
                yield _record(job, line, error)
        elif pending:
            next(iter(pending)).wait(0.05)
        else:
            return
        for response in [response for response in pending if response.done]:
            yield _record(job, pending.pop(response), response)


def _record(job: Job, line: Line, outcome: Response | EngineError) -> dict[str, Any]:
    record: dict[str, Any] = {"line": line.number}
    if "id" in line.fields:
        record["id"] = line.fields["id"]
    try:
        if isinstance(outcome, EngineError):
            raise outcome
        check_constraint_met(outcome)
        record |= describe(outcome)
    except EngineError as error:
        record["error"] = f"Line {line.number}: {error}"
    return record | {"fingerprint": job.fingerprint(line)}


def _identity(
    loading: ModelFlags, sampling: SamplingFlags, constraint: ConstraintFlags, **others: Any
) -> dict[str, Any]:
    """The flags that change results. Those left out are absent, so that adding a flag breaks no stored run."""
    model = {
        name: getattr(loading, name)
        for name in ("model", "revision", "tokenizer", "quantize", "dtype", "context_length")
    }
    if loading.model and Path(loading.model).is_dir():
        model["model"] = str(Path(loading.model).resolve())
    flags = {**model, **asdict(sampling), **asdict(constraint), **others}
    return {
        name: value.read_text("utf-8-sig") if isinstance(value, Path) else value
        for name, value in flags.items()
        if value is not None
    }
