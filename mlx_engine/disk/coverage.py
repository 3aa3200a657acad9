"""Which positions the files cover: how far a prompt can resume from them, and what is still to be written."""

from collections.abc import Iterator

from mlx_engine.disk import folder
from mlx_engine.disk.folder import Entry
from mlx_engine.schedule.layout import SNAPSHOT, Kind
from mlx_engine.schedule.prefixes import Stretch
from mlx_engine.schedule.sequence import Sequence


def resumption(entries: list[Entry], kinds: dict[str, Kind], sequence: Sequence) -> tuple[int, list[Entry]] | None:
    """The furthest position to which files can bring a sequence, and those files. A snapshot comes last."""
    runs = _runs(entries)
    ends = {sequence.outside_tiles(min(entry.usable_end, sequence.first_output)) for entry in entries}
    for end in sorted((end for end in ends if end > sequence.computed), reverse=True):
        starts = {name: _first_needed(name, kind, end, sequence.computed) for name, kind in kinds.items()}
        if all(any(_holds(run, name, start, end) for run in runs) for name, start in starts.items() if start < end):
            needed = (e for e in entries if e.stretch.start < end and e.usable_end > starts.get(e.stretch.kind, end))
            return end, sorted(needed, key=lambda entry: entry.stretch.kind == SNAPSHOT)
    return None


def missing(held: list[Stretch], entries: list[Entry]) -> list[Stretch]:
    """The parts of `held` that no file has, each within one block, from the first position."""
    runs = _runs(entries)
    gaps: list[Stretch] = []
    for kind, start, end in _joined(held):
        for run in (run for run in runs if run.kind == kind and run.start < end and run.end > start):
            gaps += _in_blocks(Stretch(kind, start, run.start))
            start = run.end
        gaps += _in_blocks(Stretch(kind, start, end))
    return sorted(gaps, key=lambda gap: gap.start)


def _first_needed(name: str, kind: Kind, end: int, computed: int) -> int:
    return end - 1 if name == SNAPSHOT else max(computed, kind.reach(end))


def _holds(run: Stretch, kind: str, start: int, end: int) -> bool:
    return run.kind == kind and run.start <= start and end <= run.end


def _runs(entries: list[Entry]) -> list[Stretch]:
    return _joined([entry.stretch._replace(end=entry.usable_end) for entry in entries])


def _joined(stretches: list[Stretch]) -> list[Stretch]:
    runs: list[Stretch] = []
    for each in sorted(stretches):
        if runs and runs[-1].kind == each.kind != SNAPSHOT and each.start <= runs[-1].end:
            runs[-1] = runs[-1]._replace(end=max(runs[-1].end, each.end))
        else:
            runs.append(each)
    return runs


def _in_blocks(stretch: Stretch) -> Iterator[Stretch]:
    kind, start, end = stretch
    while start < end:
        yield Stretch(kind, start, start := min(end, (start // folder.BLOCK + 1) * folder.BLOCK))
