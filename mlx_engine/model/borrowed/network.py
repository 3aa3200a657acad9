"""Runs a pass through one of mlx-lm's models, a sequence at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_engine.model.borrowed.weights import BorrowedWeights, leaves
from mlx_engine.model.decoder import Outputs
from mlx_engine.model.state import Buffers, Copies, make_moves
from mlx_engine.model.upstream import caches
from mlx_engine.schedule.layout import SNAPSHOT
from mlx_engine.schedule.plan import Moves, Span


class Snapshots:
    """Each sequence's list of caches. Between calls its plain KV is taken out, so a copy holds only the rest."""

    kind = SNAPSHOT

    def __init__(self, model: Any) -> None:
        self._model = model
        self.held: dict[int, Any] = {}

    def apply(self, copies: Copies) -> list[mx.array]:
        if copies.starts_afresh:
            self.held.clear()
        for buffer, [run] in copies.fills.items():
            sources = [self.held[source.buffer.name] for source in run.sources]
            self.held[buffer.name] = copy.deepcopy(sources[0]) if sources else caches.make_prompt_cache(self._model)
        for name in copies.frees:
            del self.held[name]
        return []  # a copy shares its arrays until one side writes


class BorrowedNetwork:
    def __init__(self, weights: BorrowedWeights) -> None:
        self._model, self._rows = weights.tree, weights.architecture.rows
        self._kv = {index: Buffers("full", formats) for index, formats in weights.kv.items()}
        self._snapshots = Snapshots(self._model)
        self._empty = caches.make_prompt_cache(self._model)  # all that a model with only plain KV needs
        self.states: list[Buffers | Snapshots] = [*self._kv.values(), self._snapshots]

    def move(self, moves: Moves) -> None:
        make_moves(moves, self.states)

    def forward(self, tokens: mx.array, spans: Sequence[Span]) -> Outputs | None:
        outputs, first = [], 0
        for span in spans:
            count = span.end - span.start
            own = tokens[None] if len(spans) == 1 else tokens[None, first : first + count]
            outputs += self._run(own, span)
            first += count
        if not outputs:
            return None
        logits = mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]
        return Outputs(logits if logits.shape[1] == self._rows else logits[:, : self._rows], None)

    def _run(self, tokens: mx.array, span: Span) -> list[mx.array]:
        cache = self._snapshots.held[span.places[SNAPSHOT].buffer.name] if SNAPSHOT in span.places else self._empty
        layers = list(leaves(cache))
        lent = [(layers[index], state.held[0], state.held[1]) for index, state in self._kv.items()]
        name = span.places["full"].buffer.name if lent else 0
        for layer, keys, values in lent:
            layer.state = keys[name], values[name], span.start
        try:
            # The model runs its head on every token that it is given, unless nothing reads the result.
            if silent := tokens.shape[1] - span.outputs:
                self._model(tokens[:, :silent], cache=cache)
            logits = [self._model(tokens[:, silent:], cache=cache).squeeze(0)] if span.outputs else []
            for layer in layers:
                _trim(layer)
            # With the caches, since what the logits do not need would stay lazy and pile up.
            mx.async_eval(
                logits, [array for _, array in tree_flatten([layer.state for layer in layers]) if array is not None]
            )
        finally:
            for layer, keys, values in lent:
                keys[name], values[name], _ = layer.state
                layer.state = None, None, 0
        return logits


def _trim(layer: Any) -> None:
    """A window's cache holds a whole chunk of the prompt until its next use, which the budget does not count."""
    if isinstance(layer, caches.ChunkedKVCache) and layer.offset - layer.start_position > layer.chunk_size + 1:
        layer.maybe_trim_front()
        layer.keys, layer.values = mx.contiguous(layer.keys), mx.contiguous(layer.values)
    elif isinstance(layer, caches.RotatingKVCache) and layer.size() and layer.keys.shape[2] > layer.max_size:
        keys, values, offset, keep, size, _ = layer.state
        parts = (mx.concatenate([part[:, :, :keep], part[:, :, keep - size :]], axis=2) for part in (keys, values))
        layer.state = *parts, offset, keep, size, size
