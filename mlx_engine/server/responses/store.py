"""The latest responses, in memory, for `previous_response_id` and item references."""

import json
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from mlx_engine.server.errors import ApiError

MAX_RESPONSES = 1000
MAX_BYTES = 128 * 2**20


class Stored(NamedTuple):
    items: list[dict[str, Any]]  # the conversation so far, less its instructions
    response: dict[str, Any]
    size: int  # as if it shared no items with the turns before it


class Store:
    """The least recently used go first."""

    def __init__(self) -> None:
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._owners: dict[str, str] = {}  # each output item's response
        self._size = 0
        self._lock = threading.RLock()

    def add(self, inputs: list[dict[str, Any]], input_size: int, response: dict[str, Any]) -> None:
        stored = Stored(inputs + response["output"], response, input_size + len(json.dumps(response)))
        with self._lock:
            self._responses[response["id"]] = stored
            self._owners |= {item["id"]: response["id"] for item in response["output"]}
            self._size += stored.size
            while len(self._responses) > MAX_RESPONSES or self._size > MAX_BYTES:
                self.remove(next(iter(self._responses)))

    def get(self, name: str, param: str | None = None) -> Stored:
        with self._lock:
            if name not in self._responses:
                raise _gone(name, param)
            self._responses.move_to_end(name)
            return self._responses[name]

    def item(self, name: str) -> dict[str, Any]:
        with self._lock:
            if name not in self._owners:
                raise _gone(name, "input")
            output: list[dict[str, Any]] = self.get(self._owners[name]).response["output"]
            return next(item for item in output if item["id"] == name)

    def remove(self, name: str) -> None:
        with self._lock:
            self._size -= self.get(name).size
            for item in self._responses.pop(name).response["output"]:
                del self._owners[item["id"]]


def _gone(name: str, param: str | None) -> ApiError:
    problem = (
        f"Nothing is stored as {name[:80]!r}: it has expired, or had store set to false. This server keeps its latest "
        f"{MAX_RESPONSES:,} responses, until it stops. Send the whole conversation as input."
    )
    return ApiError(400 if param else 404, problem, "previous_response_not_found", param)
