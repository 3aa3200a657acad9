"""A small model that guesses for the main one.

Its KV lies at the same places as the main model's, inside the budget. It may lag, or have gaps where it was not
run. That can spoil a guess, but never a reply.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import mlx.core as mx

from mlx_engine.model.decoder import Network
from mlx_engine.sample.sampler import Sampler
from mlx_engine.schedule.plan import Pass
from mlx_engine.schedule.sequence import Draft, Sequence
from mlx_engine.speculate.model_source import Guesses, ModelSource
from mlx_engine.speculate.source import Candidate

_NEAR = 64  # tokens behind, which it makes up in the same pass as its first guess
_CHUNK = 512  # which it reads between two of the main model's passes


class DraftModel(ModelSource):
    def __init__(self, network: Network, rows: int, sampler: Sampler, widest_pass: Callable[[int], int]) -> None:
        super().__init__(sampler)
        self.network, self._rows, self._widest_pass = network, rows, widest_pass

    def follow(self, plan: Pass[Any], hidden: mx.array | None) -> None:
        super().follow(plan, hidden)
        self.network.move(plan.moves)

    def _room(self, sequence: Sequence) -> int:
        """It runs before the pass is planned, so it can use only the room that the KV already has."""
        return sequence.room - sequence.length

    def guess(self, asked: list[tuple[Candidate, int]]) -> dict[Sequence, Draft]:
        for sequence in (each.sequence for each, _ in asked):
            if sequence.length - (start := self._resume_at(sequence)) > _NEAR:
                return {sequence: Draft((), self._catch_up(sequence, start))}
        return super().guess(asked)

    def _logits(self, so_far: Guesses) -> mx.array:
        unread = {each: own[-1:] or each.tokens[self._resume_at(each) :] for each, own in so_far.items()}
        ends = {each: each.length + len(own) for each, own in so_far.items()}
        spans = [each.span(ends[each] - len(tokens), ends[each], 1) for each, tokens in unread.items()]
        outputs = self.network.forward(self._ids(chain(*unread.values())), spans)
        assert outputs
        return self._fit(outputs.logits)

    def _resume_at(self, sequence: Sequence) -> int:
        return min(sequence.length - 1, max(sequence.drafted, *(lane.extent.start for lane in sequence.lanes.values())))

    def _catch_up(self, sequence: Sequence, start: int) -> int:
        """Reads one chunk, and gives the position that it has reached."""
        end = min(sequence.length - 1, start + min(_CHUNK, self._widest_pass(start)))
        self.network.forward(self._ids(sequence.tokens[start:end]), [sequence.span(start, end, 0)])
        mx.synchronize()  # keeps this out of the timing of the next pass
        return end

    def _ids(self, tokens: Iterable[int]) -> mx.array:
        return mx.clip(mx.array(list(tokens), mx.int32), 0, self._rows - 1)  # it does not see images

    def _fit(self, logits: mx.array) -> mx.array:
        """Two models of one vocabulary can differ in their padding rows."""
        missing = self._sampler.rows - logits.shape[1]
        if missing > 0:
            return mx.pad(logits, [(0, 0), (0, missing)], constant_values=-1e4)
        return logits[:, : self._sampler.rows]
