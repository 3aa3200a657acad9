"""Encodes the tile that a prompt has reached, a layer of the tower in each step, so that other replies go on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_engine.errors import EngineError
from mlx_engine.model.checkpoint import Checkpoint
from mlx_engine.model.vision.gemma4 import Gemma4Tower, UnifiedTower
from mlx_engine.model.vision.siglip import Gemma3Tower, SmolTower
from mlx_engine.model.vision.tower import Tower
from mlx_engine.request import PlacedTile
from mlx_engine.sample.arrays import from_numpy
from mlx_engine.schedule.plan import Slot
from mlx_engine.worker.generation import Generation
from mlx_engine.worker.ledger import Account

_TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "gemma4_unified": UnifiedTower,
    "idefics3": SmolTower,
    "smolvlm": SmolTower,
}


class ImageEncoder:
    """One tile is encoded at a time, and each sequence keeps the embeddings of at most one."""

    def __init__(self, checkpoint: Checkpoint, dtype: mx.Dtype, account: Account) -> None:
        self._checkpoint, self._dtype, self._account = checkpoint, dtype, account
        self._tower: Tower | None = None
        self._job: tuple[Generation, PlacedTile, Iterator[None]] | None = None
        self._embeddings: dict[tuple[Generation, int], mx.array] = {}  # by the tile's start
        self.tiles_encoded = 0

    def waiting(self, running: Sequence[Generation]) -> Generation | None:
        """The one whose tile to work on. What no sequence needs any more is dropped."""
        wanted = {(each, tile.start) for each in running if (tile := each.next_tile)}
        self._embeddings = {key: value for key, value in self._embeddings.items() if key in wanted}
        if self._job and (self._job[0], self._job[1].start) not in wanted:
            self._job = None
        for each in running if self._job is None and len(wanted) > len(self._embeddings) else ():
            if (tile := each.next_tile) and (each, tile.start) not in self._embeddings:
                self._job = each, tile, self._steps(each, tile)
                break
        return self._job[0] if self._job else None

    def step(self) -> None:
        assert self._job
        if next(self._job[2], self) is self:
            self._job = None

    @property
    def ready(self) -> set[Generation]:
        """Those whose next tile can be read."""
        return {generation for generation, _ in self._embeddings}

    def embeddings(self, slots: Sequence[Slot[Generation]]) -> mx.array | None:
        """For the tiles of a pass, in its order."""
        parts = [self._embeddings[slot.sequence, slot.span.tile[0]] for slot in slots if slot.span.tile]
        return mx.concatenate(parts) if parts else None

    def _steps(self, generation: Generation, tile: PlacedTile) -> Iterator[None]:
        tower = self._tower or _TOWERS[self._checkpoint.architecture.raw["model_type"]](self._checkpoint, self._dtype)
        needs, length = self._account.needs, tile.end - tile.start
        scratch = max(needs.image_scratch, tower.scratch(tile.pixels.size // 3), needs.pass_size(length, tile.start))
        if self._tower is None or scratch > needs.image_scratch:
            weights = needs.weight_bytes + tower.nbytes * (self._tower is None)
            self._account.change(replace(needs, weight_bytes=weights, image_scratch=scratch), "Its vision tower")
        self._tower = tower
        while not self._account.is_within_memory:  # cached prefixes give way first
            yield
        steps = tower.encode(from_numpy(tile.pixels * tile.scale + tile.shift))
        try:
            while True:
                mx.eval(next(steps))
                yield
        except StopIteration as end:
            embeddings = end.value
        if embeddings.shape != (length, self._checkpoint.architecture.text["hidden_size"]):
            raise EngineError(f"The vision tower gave {embeddings.shape} for {length} tokens. Its config is wrong.")
        mx.eval(embeddings)
        self._embeddings[generation, tile.start] = embeddings
        self.tiles_encoded += 1
