"""Picks tokens from logits on the device. A draw depends only on the logits, the seed and the position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_engine.request import MAX_LOGPROBS, Options
from mlx_engine.sample.arrays import from_numpy, to_list
from mlx_engine.sample.filters import best_first, draw_tokens, random_key
from mlx_engine.sample.penalties import Penalties, penalised


class Draw(NamedTuple):
    """How to pick the token at one position."""

    options: Options
    seed: int
    position: int
    penalties: Penalties | None = None
    mask: NDArray[np.bool_] | None = None  # the tokens that a grammar allows
    instead: NDArray[np.bool_] | None = None  # if given, the pick is free, and these stand in for one that is masked


class Pick(NamedTuple):
    token: int
    is_finite: bool
    logprobs: list[tuple[int, float]] | None  # the token's own, then the alternatives


@dataclass(frozen=True)
class Picks:
    """Tokens that may still be on their way. `tokens` can feed the next pass before `read` waits for them."""

    tokens: mx.array
    totals: mx.array
    alternatives: dict[int, int]  # how many, for each pick whose log-probabilities are wanted
    logprobs: tuple[mx.array, ...]  # for those: the ids, the token's own first, and their values

    def read(self) -> list[Pick]:
        listed = zip(self.alternatives.items(), *map(to_list, self.logprobs), strict=True)
        logprobs = {index: list(zip(ids, values, strict=True))[: 1 + count] for (index, count), ids, values in listed}
        pairs = enumerate(zip(to_list(self.tokens), to_list(self.totals), strict=True))
        return [Pick(token, math.isfinite(total), logprobs.get(index)) for index, (token, total) in pairs]


class Sampler:
    def __init__(self, rows: int, padding: Sequence[int]) -> None:
        """`padding` lists the rows of the model's head that are never sampled."""
        self.rows, self._token_count = rows, rows - len(padding)
        self._padding = None
        if padding:
            self._padding = mx.zeros(rows).at[mx.array(list(padding))].add(-mx.inf)
            mx.eval(self._padding)

    def submit(self, logits: mx.array, draws: Sequence[Draw]) -> Picks:
        logits = logits.astype(mx.float32)
        # One NaN or infinity spoils the sum, whereas argmax would quietly pick something.
        totals = logits.sum(axis=-1)
        allowed = logits if self._padding is None else logits + self._padding
        tokens = _pick_within_masks(penalised(allowed, [draw.penalties for draw in draws]), draws)
        asked = ((index, draw.options.logprobs) for index, draw in enumerate(draws))
        alternatives = {index: min(count, self._token_count) for index, count in asked if count is not None}
        logprobs: tuple[mx.array, ...] = ()
        if alternatives:
            own, own_allowed, chosen = (_take(each, list(alternatives)) for each in (logits, allowed, tokens[:, None]))
            # Always as many, since the order of equal tokens depends on how many are sought.
            top = min(MAX_LOGPROBS, self._token_count) * any(alternatives.values())
            logprobs = _logprobs(own, own_allowed, chosen, top)
        mx.async_eval(tokens, totals, logprobs)
        return Picks(tokens, totals, alternatives, logprobs)

    def score(self, logits: mx.array, tokens: Sequence[int], alternatives: int) -> list[list[tuple[int, float]]]:
        """For each row of logits: its given token and the likeliest ones, each with its log-probability."""
        logits = logits.astype(mx.float32)
        allowed = logits if self._padding is None else logits + self._padding
        found = _logprobs(
            logits, allowed, mx.array(list(tokens), mx.uint32)[:, None], min(alternatives, self._token_count)
        )
        return [list(zip(ids, values, strict=True)) for ids, values in zip(*map(to_list, found), strict=True)]


def _pick_within_masks(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    tokens = _pick(_masked(logits, [draw.mask if draw.instead is None else draw.instead for draw in draws]), draws)
    if indices := [index for index, draw in enumerate(draws) if draw.instead is not None]:
        own, places = [draws[index] for index in indices], mx.array(indices)
        free, masks = _pick(_take(logits, indices), own), from_numpy(np.array([draw.mask for draw in own]))
        tokens[places] = mx.where(mx.take_along_axis(masks, free[:, None], axis=1)[:, 0], free, tokens[places])
    return tokens


def _masked(logits: mx.array, masks: Sequence[NDArray[np.bool_] | None]) -> mx.array:
    if all(mask is None for mask in masks):
        return logits
    free = np.ones(logits.shape[1], np.bool_)
    return mx.where(from_numpy(np.stack([free if mask is None else mask for mask in masks])), logits, -mx.inf)


def _pick(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """All the draws with one top_k are made together, and so are all the greedy ones."""
    groups: dict[int | None, list[int]] = {}
    for index, draw in enumerate(draws):
        groups.setdefault(draw.options.top_k if draw.options.temperature else None, []).append(index)
    picked = []
    for top_k, indices in groups.items():
        own, members = _take(logits, indices), [draws[index] for index in indices]
        if top_k is None:
            picked.append(own.argmax(axis=1))
        else:
            keys = [random_key(draw.seed, draw.position) for draw in members]
            picked.append(draw_tokens(own, [draw.options for draw in members], keys))
    if len(picked) == 1:
        return picked[0]
    return mx.concatenate(picked)[from_numpy(np.argsort([index for indices in groups.values() for index in indices]))]


def _take(values: mx.array, indices: list[int]) -> mx.array:
    return values if len(indices) == len(values) else values[mx.array(indices)]


def _logprobs(logits: mx.array, allowed: mx.array, tokens: mx.array, top: int) -> tuple[mx.array, mx.array]:
    ids = mx.concatenate([tokens, best_first(allowed, top)], axis=1) if top else tokens
    return ids, mx.take_along_axis(logits, ids, axis=1) - mx.logsumexp(logits, axis=1, keepdims=True)
