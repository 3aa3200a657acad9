"""`mlx-engine bench`: runs the benchmark's rows and prints them."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import typer

from mlx_engine.bench.contest import Arena
from mlx_engine.bench.load import load_server
from mlx_engine.bench.suite import GROUPS, describe_machine
from mlx_engine.cli.terminal import note, print_table, printable
from mlx_engine.errors import InvalidRequestError


def run(model: str | None, mask_tokenizer: str, only: list[str], repeats: int, as_json: bool) -> None:
    if unknown := set(only) - set(GROUPS):
        raise InvalidRequestError(f"There is no group {min(unknown)!r}. Use {', '.join(GROUPS)}.")
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as closing:
        arena = Arena(model, mask_tokenizer, repeats, Path(scratch), closing)
        machine = describe_machine(arena)
        for name in only or GROUPS:
            note(f"Measuring: {name}")
            rows += (result.summary() for result in GROUPS[name](arena) if result.ours)
    if as_json:
        print(json.dumps({"machine": machine, "repeats": repeats, "rows": rows}, indent=2))
        return
    print(printable(", ".join(f"{key}: {value}" for key, value in machine.items())))
    print_table(["Work", "Ours", "Baseline", "Unit", "Median (range)", "Target"], list(map(_cells, rows)))


def run_against(url: str, model: str, api_key: str | None, requests: int, as_json: bool) -> None:
    figures = load_server(url, model, api_key, requests)
    lines = (
        f"{name.replace('_', ' ')}: {value:.2f}" if isinstance(value, float) else f"{name.replace('_', ' ')}: {value}"
        for name, value in figures.items()
    )
    print(json.dumps(figures, indent=2) if as_json else printable("\n".join(lines)))
    if figures["failures"]:
        raise typer.Exit(1)


def _cells(row: dict[str, Any]) -> list[str]:
    times = "" if row["baseline"] is None else "x"
    low, high = row["spread"]
    target = ""
    if row["met"] is not None:
        bound = f">= {row['at_least']}" if row["at_most"] is None else f"<= {row['at_most']}"
        target = f"{bound}{times} {'met' if row['met'] else 'MISSED'}"
    baseline = f"{row['baseline']:.4g}" if times else ""
    score = f"{row['score']:.2f}{times} ({low:.2f}-{high:.2f})"
    return [row["name"], f"{row['ours']:.4g}", baseline, row["unit"], score, target]
