"""A snapshot of what the engine is doing."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    running: int
    waiting: int
    kv_budget: int
    kv_live_bytes: int
    kv_cached_bytes: int
    kv_peak_bytes: int  # of live and cached together
    kv_sequence_bytes: tuple[int, ...]  # of each running sequence, oldest first
    weight_bytes: int
    scratch_bytes: int
    preemptions: int
    forward_passes: int
    lookahead_passes: int  # submitted before the previous token was read
    prompt_tokens: int  # of requests that have run and ended
    cached_tokens: int
    computed_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_draft_tokens: int
