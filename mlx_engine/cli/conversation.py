"""A chat's messages: the part that fits the context, and the file that they are saved in."""

import bisect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from mlx_engine.errors import InvalidRequestError, one_line
from mlx_engine.text.messages import Message, check_messages


class Conversation:
    """Turns dropped from the context are still saved."""

    def __init__(self, system: str | None) -> None:
        self.system = system
        self.turns: list[Message] = []
        self._first_seen = 0

    def clear(self) -> None:
        self.turns, self._first_seen = [], 0

    def ask(self, text: str) -> None:
        if self.turns and self.turns[-1]["role"] == "user":
            self.turns.pop()  # it got no reply, and templates need the roles to alternate
        self.turns.append({"role": "user", "content": text})

    def answer(self, text: str) -> None:
        self.turns.append({"role": "assistant", "content": text})

    def take_back_reply(self) -> None:
        if not any(turn["role"] == "user" for turn in self.turns):
            raise InvalidRequestError("There is no message to retry yet.")
        while self.turns[-1]["role"] != "user":
            self.turns.pop()

    def fit(self, fits: Callable[[list[Message]], bool]) -> tuple[list[Message], int]:
        """The newest turns that `fits` accepts, at least the last, and how many more messages that drops."""
        later = [i for i, turn in enumerate(self.turns) if turn["role"] == "user" and i > self._first_seen]
        start = self._first_seen
        if later and not fits(self._messages(start)):
            start = later[bisect.bisect_left(later[:-1], True, key=lambda i: fits(self._messages(i)))]
        return self._messages(start), start - self._first_seen

    def drop(self, count: int) -> None:
        self._first_seen += count

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a crash leaves the old chat or the new one."""
        if not self._messages(0):
            raise InvalidRequestError("There is nothing to save yet.")
        path = path.resolve()
        if path.exists() and path.stat().st_size:
            try:
                _read(path)
            except InvalidRequestError:
                raise InvalidRequestError(f"{path} exists and is not a saved chat. Choose another name.") from None
        if not path.parent.is_dir():
            raise InvalidRequestError(f"There is no folder {path.parent}. Make it, or choose another.")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "chat.json")
            draft.touch(0o600)
            draft.write_text(json.dumps({"messages": self._messages(0)}, ensure_ascii=False, indent=2) + "\n", "utf-8")
            draft.replace(path)

    def load(self, path: Path) -> None:
        messages = _read(path)
        self.system = messages.pop(0)["content"] if messages[0]["role"] == "system" else None
        self.turns, self._first_seen = messages, 0

    def _messages(self, start: int) -> list[Message]:
        return ([{"role": "system", "content": self.system}] if self.system else []) + self.turns[start:]


def _read(path: Path) -> list[Message]:
    try:
        saved = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not JSON ({one_line(error)}).") from None
    messages = saved.get("messages") if isinstance(saved, dict) else saved
    if not isinstance(messages, list):
        raise InvalidRequestError(f'{path} must hold a list of messages, or {{"messages": [...]}}.')
    return check_messages(messages)
