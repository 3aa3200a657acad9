"""Writes a batch's input as a table, with its results as new columns."""

import csv
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_engine.cli.batch.identity import Record
from mlx_engine.cli.batch.lines import Input
from mlx_engine.cli.batch.results import Results
from mlx_engine.errors import InvalidRequestError

# Some spreadsheets trim a cell, or take full-width signs for these.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")


class Table:
    """The results are kept beside it as JSONL, which is what survives a kill and is resumed from."""

    def __init__(self, path: Path) -> None:
        self._path, self.results_path = path.resolve(), path.with_name(f"{path.name}.jsonl")
        if path.exists() and not self.results_path.exists() and (path.stat().st_size or not path.is_file()):
            raise InvalidRequestError(f"{path} exists, and is not the table of a batch. Choose another output file.")
        if path.exists() and path.stat().st_size and path.stat().st_mtime > self.results_path.stat().st_mtime:
            raise InvalidRequestError(f"{path} was changed after the batch wrote it. Move it away, and run again.")

    def write(self, source: Input, results: Results) -> None:
        places: dict[int, int] = {}
        added: dict[tuple[bool, str], None] = {}
        for place, record in results.records():
            places[record["line"]] = place
            added |= dict.fromkeys(_cells(record))
        new, rows = sorted(added, key=lambda column: column[0]), _rows(source)
        header = next(rows, (0, []))[1]
        for _, name in new:
            while name in map(str.strip, header):
                name = f"model_{name}"
            header.append(_inert(name))
        is_csv = self._path.suffix.lower() == ".csv"
        separator = "\t" if not is_csv else ";" if source.is_table and source.separator == ";" else ","
        with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            # Without the BOM, Excel reads the file in another encoding.
            with (draft := Path(folder, "table")).open(
                "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
            ) as file:
                writer, width = csv.writer(file, delimiter=separator), len(header) - len(new)
                writer.writerow(header)
                for number, own in rows:
                    cells = _cells(results.record_at(places[number])) if number in places else {}
                    answers = [_inert(_as_text(cells.get(column))) for column in new]
                    writer.writerow([*(own + [""] * width)[:width], *answers, *own[width:]])
            shutil.copymode(self.results_path, draft)
            written = self.results_path.stat().st_mtime_ns
            os.utime(draft, ns=(written, written))  # so that a later time means somebody's edit
            draft.replace(self._path)


def _rows(source: Input) -> Iterator[tuple[int, list[str]]]:
    if source.is_table:
        yield from source.rows()
        return
    names = list({name: None for line in source for name in line.fields})
    yield 0, list(map(_inert, names))
    for line in source:
        values = ((name, line.fields.get(name)) for name in names)
        yield line.number, [_inert(v or "" if isinstance(v, str | None) else line.as_written(n)) for n, v in values]


def _cells(record: Record) -> dict[tuple[bool, str], Any]:
    """By whether the column is a remark on the answer, and its name."""
    parsed = record.get("parsed")
    answers = dict(parsed) if isinstance(parsed, dict) else {"answer": record.get("parsed", record.get("text"))}
    answers |= {f"p_{label}": value for label, value in record.get("probabilities", {}).items()}
    remarks: dict[str, Any] = {name: record[name] for name in ("reasoning", "tool_calls", "error") if name in record}
    if "logprobs" in record:
        remarks["logprob"] = sum(entry["logprob"] for entry in record["logprobs"])
    if record.get("finish_reason") == "length":
        remarks["cut_short"] = True
    groups = ({} if "error" in record else answers, remarks)
    return {(bool(index), name): value for index, group in enumerate(groups) for name, value in group.items()}


def _as_text(value: Any) -> str:
    return value or "" if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
