"""Replaces a file in one step, so that a crash leaves the old one or the new one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` unless the block raises."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (draft := Path(folder, "draft"))
        draft.replace(path)
