"""The models that a server answers with: its own, and any in the local Hub cache, loaded when a request names one."""

import asyncio
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

from mlx_engine import hub
from mlx_engine.engine import Engine, start_engine
from mlx_engine.errors import EngineError, MemoryBudgetError, ModelLoadError, NoRoomError
from mlx_engine.model.checkpoint import Checkpoint
from mlx_engine.server.errors import ApiError
from mlx_engine.settings import Settings
from mlx_engine.stats import Stats

_ROOM_TO_WORK = 32_768  # tokens. Idle models give way until the one that is asked for has these, or its whole context.


class Library:
    """Every method may be called from any thread."""

    def __init__(self, engine: Engine, settings: Settings | None = None) -> None:
        """`settings` are those of `engine`. Without them, it is the only model."""
        self.default, self._settings = engine.model.name, settings
        self._default_context = engine.model.context_length
        self._engines = OrderedDict({self.default: engine})  # the least recently used first
        self._users: Counter[str] = Counter()
        self._lock, self._loading = threading.RLock(), threading.Lock()
        self._waiting_room = ThreadPoolExecutor(1, "mlx-engine-load")
        self._is_closed = False
        self.retired: Counter[str] = Counter()  # the counts in the stats of models that were unloaded

    def resolve(self, name: str) -> str:
        """The model that answers to a name."""
        if self._settings is None or name == self.default or not hub.is_hub_id(name):
            return self.default
        if name not in self._engines and not hub.cached(name):
            problem = f"{name} is not in this machine's Hub cache. Download it there with `mlx-engine pull {name}`."
            raise ApiError(404, problem, "model_not_found", "model")
        return name

    def context_lengths(self) -> dict[str, int]:
        """Of all that can be served. A model that is loaded gives what memory allows."""
        found = (
            {files.name: _context_length(files.name, files.folder) for files in hub.cached_models()}
            if self._settings
            else {}
        )
        with self._lock:
            loaded = {name: engine.max_length for name, engine in self._engines.items()}
        usable = {name: length for name, length in found.items() if length and name != self.default}
        return {self.default: self._default_context, **usable, **loaded}

    def stats(self) -> list[Stats]:
        return [engine.stats() for engine in list(self._engines.values())]

    def acquire(self, name: str) -> Engine:
        """It is not unloaded until `release`."""
        with self._lock:
            self._users[name] += 1
        try:
            engine = self._engines.get(name) or self._load(name)
            while engine.max_length < min(engine.model.context_length, _ROOM_TO_WORK) and self._unload_one():
                pass
        except BaseException:
            self.release(name)
            raise
        return engine

    async def acquire_async(self, name: str) -> Engine:
        """Requests that wait for a load take no thread from those whose model is ready."""
        pool = None if name in self._engines else self._waiting_room
        return await asyncio.get_running_loop().run_in_executor(pool, self.acquire, name)

    def release(self, name: str) -> None:
        with self._lock:
            self._users[name] -= 1
            if name in self._engines:
                self._engines.move_to_end(name)

    @contextmanager
    def using(self, name: str) -> Iterator[Engine]:
        engine = self.acquire(name)
        try:
            yield engine
        finally:
            self.release(name)

    def close(self) -> None:
        self._is_closed = True
        for engine in list(self._engines.values()):
            engine.close()

    def _load(self, name: str) -> Engine:
        assert self._settings
        with self._loading:
            while name not in self._engines:
                try:
                    engine = start_engine(self._settings if name == self.default else self._for_another(name), None)
                except NoRoomError as error:
                    self._make_room(error)
                except EngineError as error:
                    if isinstance(error, MemoryBudgetError) and self._unload_one():
                        continue  # it has no room for the kv_budget
                    raise ApiError(400, str(error), param="model") from error
                else:
                    with self._lock:
                        self._engines[name] = engine
                    if self._is_closed:
                        engine.close()
            return self._engines[name]

    def _for_another(self, name: str) -> Settings:
        """The settings that are about this machine carry over. Its files are given, so nothing is downloaded."""
        assert self._settings
        if (files := hub.cached(name)) is None:
            raise ModelLoadError(f"{name} has left the Hub cache.")
        return self._settings.for_another(files)

    def _make_room(self, error: NoRoomError) -> None:
        if error.can_ever_fit and self._unload_one():
            return
        if error.can_ever_fit and self._engines:
            raise ApiError(503, "This model does not fit beside the ones that are in use. Try again shortly.")
        raise ApiError(400, str(error), param="model")

    def _unload_one(self) -> bool:
        with self._lock:
            if (name := next((name for name in self._engines if not self._users[name]), None)) is None:
                return False
            engine = self._engines.pop(name)
            self.retired.update({key: value for key, value in asdict(engine.stats()).items() if isinstance(value, int)})
        engine.close()
        return True


@lru_cache(maxsize=1024)
def _context_length(name: str, folder: Path) -> int | None:
    with suppress(EngineError):  # the cache holds every kind of model
        return Checkpoint.of(hub.ModelFiles(name, folder)).architecture.context_length
    return None
