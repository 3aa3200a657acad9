"""Writes a batch's input as a table, with its results as new columns."""

import csv
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_engine.cli.batch.identity import Record
from mlx_engine.cli.batch.lines import Input
from mlx_engine.cli.batch.results import Results
from mlx_engine.cli.files import replacing
from mlx_engine.errors import InvalidRequestError

# Some spreadsheets trim a cell, or take full-width signs for these.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class Table:
    """It is made from the results that are kept as JSONL, and replaces only a table that a batch wrote."""

    def __init__(self, path: Path) -> None:
        self._path, self._hashes = path.resolve(), path.with_name(f".{path.name}.sha256")
        self._check_is_ours()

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
        with replacing(self._path) as draft:
            # Without the BOM, Excel reads the file in another encoding.
            with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
                writer, width = csv.writer(file, delimiter=separator), len(header) - len(new)
                writer.writerow(header)
                for number, own in rows:
                    cells = _cells(results.record_at(places[number])) if number in places else {}
                    answers = [_inert(_as_text(cells.get(column), separator)) for column in new]
                    writer.writerow([*(own + [""] * width)[:width], *answers, *own[width:]])
            self._hashes.write_text(f"{self._check_is_ours()} {_hash(draft)}")  # both, in case of a kill just here
            if self._path.exists():
                shutil.copymode(self._path, draft)

    def _check_is_ours(self) -> str:
        """Gives its hash, if it has any content."""
        if not self._path.exists() or (self._path.is_file() and not self._path.stat().st_size):
            return ""
        if self._path.is_file() and self._hashes.exists() and (found := _hash(self._path)) in self._hashes.read_text():
            return found
        raise InvalidRequestError(
            f"{self._path} was not written by a batch, or has been changed since. Move it away, and run again."
        )


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _rows(source: Input) -> Iterator[tuple[int, list[str]]]:
    if source.is_table:
        yield from source.rows()
        return
    names = source.columns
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


def _as_text(value: Any, separator: str) -> str:
    if isinstance(value, float) and separator == ";":  # such a spreadsheet would read 0.125 as 125
        return json.dumps(value).replace(".", ",")
    return value or "" if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _inert(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
