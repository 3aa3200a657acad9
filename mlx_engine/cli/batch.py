"""`mlx-engine batch`: runs a JSONL file of requests and writes each result as it finishes."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from mlx_engine.cli.batch_identity import Identity
from mlx_engine.cli.batch_input import OPTION_FIELDS, Job, Line, Template, read_lines
from mlx_engine.cli.batch_output import Results
from mlx_engine.cli.flags import ConstraintFlags, SamplingFlags, check_raw, load
from mlx_engine.cli.generate import check_constraint_met, describe
from mlx_engine.cli.live import LiveView
from mlx_engine.cli.terminal import note
from mlx_engine.errors import EngineError, InvalidRequestError
from mlx_engine.response.response import Response
from mlx_engine.settings import Settings

if TYPE_CHECKING:
    from mlx_engine.engine import Engine

_QUEUED_PER_RUNNING = 4  # enough to keep the engine full, however long the input is
_ERRORS_SHOWN = 5


def run(
    source: Path,
    output: Path,
    template: str | None,
    option_fields: list[str],
    system: str | None,
    raw: bool,
    loading: Settings,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
) -> None:
    if not source.is_file():
        raise InvalidRequestError(f"{source} is not a file. Give a JSONL file, with one request a line.")
    if output.exists() and output.samefile(source):
        raise InvalidRequestError("The output would overwrite the input. Choose another output file.")
    options = sampling.options() | constraint.options()
    check_raw(raw, system, options)
    if option_fields and (template is None or not set(option_fields) <= set(OPTION_FIELDS)):
        raise InvalidRequestError(f"--option-field goes with --template, and takes one of {', '.join(OPTION_FIELDS)}.")
    job = Job(None if template is None else Template(template), option_fields, system, raw, options, source.parent)
    failures = 0
    with contextlib.closing(Results(output)) as results:
        identity = Identity.of(job, loading, sampling, constraint)
        total = results.resume(read_lines(source), identity)
        if unused := sorted({name for line in read_lines(source) for name in job.data_named_as_options(line)}):
            note(f"Read as data, not as options: {', '.join(unused)}. --option-field NAME makes one an option.")
        if results.finished:
            note(f"Resuming: {len(results.finished):,} of {total:,} lines are already in {output}.")
        if results.outdated:
            note(f"Running {results.outdated:,} again: they were cut short, or their fields are now read differently.")
        if len(results.finished) == total:
            results.prune()
        else:
            lines = (line for line in read_lines(source) if line.number not in results.finished)
            with load(loading) as engine, LiveView(engine, total, len(results.finished)) as view:
                engine.check_options(**options)
                if results.has_format_1 and not identity.has_own_sampling:
                    note(f"The results in {output} were made without the family's default sampling. So are the rest.")
                    engine.model = replace(engine.model, defaults={})
                results.prune()  # only now, so that a run which cannot start costs nothing
                for line, outcome in _outcomes(engine, job, lines, _QUEUED_PER_RUNNING * loading.max_running):
                    results.write(line, record := _record(line, outcome) | identity.stamp(line))
                    view.done += 1
                    failures += "error" in record
                    if "error" in record and failures <= _ERRORS_SHOWN:
                        note(record["error"])
    note(f"{total - failures:,} results and {failures:,} errors in {output}.")
    if failures:
        raise typer.Exit(1)


def _outcomes(
    engine: "Engine", job: Job, lines: Iterator[Line], window: int
) -> Iterator[tuple[Line, Response | EngineError]]:
    """One for each line, in the order in which they finish."""
    pending: dict[Response, Line] = {}
    while True:
        if len(pending) < window and (line := next(lines, None)):
            try:
                pending[job.submit(engine, line)] = line
            except EngineError as error:
                yield line, error
        elif pending:
            next(iter(pending)).wait(0.05)
        else:
            return
        for response in [response for response in pending if response.done]:
            yield pending.pop(response), response


def _record(line: Line, outcome: Response | EngineError) -> dict[str, Any]:
    try:
        if isinstance(outcome, EngineError):
            raise outcome
        check_constraint_met(outcome)
        return describe(outcome)
    except EngineError as error:
        return {"error": f"Line {line.number}: {error}"}
