"""The step loop. Every request goes through it, whatever its options."""

import traceback
from dataclasses import dataclass
from typing import cast

import mlx.core as mx

from mlx_engine.decode.sampling import Picks, Sampler
from mlx_engine.errors import EngineError, one_line
from mlx_engine.generation import Generation
from mlx_engine.model.attention import Segment
from mlx_engine.model.kv import KVBuffers
from mlx_engine.model.runner import Runner
from mlx_engine.response import FinishReason
from mlx_engine.schedule.scheduler import Limits, Scheduler
from mlx_engine.schedule.sequence import Slot
from mlx_engine.stats import Stats


@dataclass(frozen=True)
class Parts:
    """What the loop runs on. Lazy arrays cannot cross threads, so the worker's thread builds them."""

    runner: Runner
    sampler: Sampler
    limits: Limits


class Worker:
    """Owns every MLX array. Only its own thread may call it; others may read `published`."""

    def __init__(self, parts: Parts) -> None:
        self._runner, self._sampler, self._limits = parts.runner, parts.sampler, parts.limits
        self.layout = self._runner.layout
        self.scheduler: Scheduler[Generation] = Scheduler(self.layout, parts.limits, self._runner.new_kv)
        self._picks: Picks | None = None  # sampled, but not yet read
        self._picked_for: list[Generation] = []
        self._added = self._passes = self._lookaheads = self._computed = self._generated = 0
        self._publish()

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting or self._picks)

    def add(self, generation: Generation) -> None:
        self.scheduler.add(generation)
        self._added += 1

    def step(self) -> None:
        """One pass. It is submitted before the last one's tokens are read, which hides the host's time."""
        try:
            slots = self.scheduler.plan()
            self._publish()
            logits = self._forward(slots) if slots else None
            self._read_picks()
            if logits is not None:
                self._sample(logits, [slot.sequence for slot in slots if slot.samples])
            if any(slot.start < slot.sequence.prompt_length for slot in slots):
                self._await_prefill(slots)
        except Exception as error:  # the KV of everyone in the pass is now in doubt
            self._picks = None
            victims = {*self.scheduler.running, *self._picked_for} or {next(iter(self.scheduler.waiting))}
            for generation in victims:
                self.end(generation, error)

    def end(self, generation: Generation, end: FinishReason | Exception) -> None:
        if generation.has_ended:
            return
        if isinstance(end, Exception) and not isinstance(end, EngineError):
            cause, end = end, EngineError(f"Generation failed: {one_line(end)}")
            end.__cause__ = cause
        if isinstance(end, Exception):
            _drop_frames(end)
        self.scheduler.remove(generation, keep_prefix=not isinstance(end, Exception))
        self._publish()  # first, so that a reader who sees the end also sees the memory freed
        generation.finish(end)

    def _forward(self, slots: list[Slot[Generation]]) -> mx.array | None:
        segments = [Segment(cast(KVBuffers, slot.sequence.kv), slot.start, slot.end) for slot in slots]
        rows, width = [], 0
        for slot in slots:
            width += slot.end - slot.start
            if slot.samples:
                rows.append(width - 1)
        logits = self._runner.forward(self._input_tokens(slots), segments, rows)
        for slot in slots:
            slot.sequence.computed = slot.end
        self._passes += 1
        self._lookaheads += self._picks is not None
        self._computed += width
        return logits

    def _input_tokens(self, slots: list[Slot[Generation]]) -> mx.array:
        """A decoding sequence's token comes straight from the device; the others, from the host."""
        unread = [slot.sequence for slot in slots if slot.sequence.unread]
        known = [token for slot in slots for token in slot.sequence.tokens[slot.start : slot.end]]
        if self._picks is None or not unread:
            return mx.array(known, mx.uint32)
        if not known and unread == self._picked_for:
            return self._picks.tokens
        order: list[int] = []
        next_known = len(self._picked_for)
        for slot in slots:
            if slot.sequence.unread:
                order.append(self._picked_for.index(slot.sequence))
            else:
                order += range(next_known, next_known + slot.end - slot.start)
                next_known += slot.end - slot.start
        return mx.concatenate([self._picks.tokens, mx.array(known, mx.uint32)])[mx.array(order)]

    def _sample(self, logits: mx.array, generations: list[Generation]) -> None:
        rows = {}
        for index, generation in enumerate(generations):
            if not generation.has_ended:  # its last token, read just now, may have ended it
                try:
                    rows[index] = generation.next_row()
                except Exception as error:
                    self.end(generation, error)
        if not rows:
            return
        if len(rows) < len(generations):
            logits = logits[mx.array(list(rows))]
        self._picks = self._sampler.submit(logits, list(rows.values()))
        self._picked_for = [generations[index] for index in rows]
        for generation in self._picked_for:
            generation.unread = 1

    def _read_picks(self) -> None:
        if self._picks is None:
            return
        for generation, pick in zip(self._picked_for, self._picks.read(), strict=True):
            generation.unread = 0
            if generation.has_ended:
                continue
            self._generated += 1
            try:
                if reason := generation.accept(pick):
                    self.end(generation, reason)
            except Exception as error:
                self.end(generation, error)
        self._picks, self._picked_for = None, []

    def _await_prefill(self, slots: list[Slot[Generation]]) -> None:
        """Running ahead of a prompt chunk would gain nothing, and would delay first tokens and cancellation."""
        mx.synchronize()
        for slot in slots:
            channel = slot.sequence.channel
            channel.prefilled = max(channel.prefilled, min(slot.end, slot.sequence.prompt_length))
        self._read_picks()
        self._publish()

    def _publish(self) -> None:
        scheduler = self.scheduler
        stats = Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_budget=self._limits.kv_budget,
            kv_live_bytes=scheduler.live_bytes,
            kv_cached_bytes=scheduler.prefixes.size,
            kv_peak_bytes=scheduler.peak_bytes,
            kv_sequence_bytes=tuple(map(scheduler.size_of, scheduler.running)),
            weight_bytes=self._runner.weight_bytes,
            scratch_bytes=self._runner.scratch_bytes,
            preemptions=scheduler.preemptions,
            forward_passes=self._passes,
            lookahead_passes=self._lookaheads,
            computed_tokens=self._computed,
            generated_tokens=self._generated,
        )
        self.published = (stats, self._added)


def _drop_frames(error: BaseException | None) -> None:
    """An error outlives its request, and its frames would keep the pass's arrays alive."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__
