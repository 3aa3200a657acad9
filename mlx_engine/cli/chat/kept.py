"""The terminal's conversations, kept in the user's data folder: one file each, named by its number."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Self

import platformdirs

from mlx_engine.chat.messages import Message
from mlx_engine.cli.chat.transcript import excerpt, write_privately
from mlx_engine.cli.terminal import note, print_table
from mlx_engine.errors import InvalidRequestError, one_line

_CHATS_IN_HISTORY = 20


@dataclass
class KeptChat:
    """What was typed is kept with its chat, so deleting one also takes it out of the input history."""

    messages: list[Message] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)  # the model and the options
    inputs: list[str] = field(default_factory=list)
    path: Path | None = None
    _stamp: tuple[int, int] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stamp, saved = _stamp(path), json.loads(path.read_text("utf-8-sig"))
            return cls(list(saved["messages"]), dict(saved["setup"]), list(map(str, saved["inputs"])), path, stamp)
        except (ValueError, LookupError, TypeError) as error:
            raise InvalidRequestError(f"{path} is damaged ({one_line(error)}).") from None

    @classmethod
    def numbered(cls, number: int | None) -> Self:
        """None is the one that was used last."""
        paths = [path for path in _paths() if number in (None, int(path.stem))]
        if not paths:
            raise InvalidRequestError(f"There is no chat {number or 'to continue'}. `mlx-engine chats` lists them.")
        return cls.read(paths[0])

    def write(self) -> None:
        """If another terminal has continued the same chat, this one goes on under a new number."""
        if self.path is None or not self.path.exists() or _stamp(self.path) != self._stamp:
            self.path = _new_path()
        write_privately(self.path, {"messages": self.messages, "setup": self.setup, "inputs": self.inputs})
        self._stamp = _stamp(self.path)


def earlier_inputs() -> Iterator[str]:
    """The newest first."""
    for path in _paths()[:_CHATS_IN_HISTORY]:
        with contextlib.suppress(InvalidRequestError, OSError):
            yield from reversed(KeptChat.read(path).inputs)


def list_chats() -> None:
    rows = []
    for path in reversed(_paths()):
        when = f"{datetime.fromtimestamp(path.stat().st_mtime):%Y-%m-%d %H:%M}"
        try:
            chat = KeptChat.read(path)
            first = next((excerpt(each, 40) for each in chat.messages if each["role"] == "user"), "")
            rows.append([path.stem, when, str(chat.setup["settings"]["model"]).rpartition("/")[2], first])
        except (InvalidRequestError, LookupError, TypeError):
            rows.append([path.stem, when, "", "(damaged)"])
    if rows:
        print_table(["Chat", "Last used", "Model", "First question"], rows)
    note(f"`mlx-engine chat --resume N` continues one. They are in {_folder()}." if rows else "No chat is kept.")


def delete_chats(numbers: list[str]) -> None:
    paths = {path.stem: path for path in _paths()}
    if unknown := set(numbers) - {"all", *paths}:
        raise InvalidRequestError(f"There is no chat {min(unknown)}. `mlx-engine chats` lists them.")
    for number in (chosen := paths if "all" in numbers else set(numbers)):
        paths[number].unlink()
    note(f"Deleted {len(chosen)} of {len(paths)} chats.")


def _folder() -> Path:
    return platformdirs.user_data_path("mlx-engine") / "chats"


def _paths() -> list[Path]:
    """The last used first."""
    paths = (path for path in _folder().glob("*.json") if path.stem.isdecimal() and path.stat().st_size)
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _new_path() -> Path:
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    numbers = count(1 + max((int(path.stem) for path in _paths()), default=0))
    while True:
        with contextlib.suppress(FileExistsError):  # another terminal has just taken it
            (path := _folder() / f"{next(numbers)}.json").touch(0o600, exist_ok=False)
            return path


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_ino, path.stat().st_mtime_ns
