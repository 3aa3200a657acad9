"""Picks tokens from logits on the device. A draw depends only on the logits, the seed and the position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_engine.picks import ANY_TOKEN, Choices, Mask, Odds, Pick
from mlx_engine.request import MAX_LOGPROBS, Options
from mlx_engine.sample.arrays import from_numpy, to_list
from mlx_engine.sample.filters import best_first, draw_tokens, random_key
from mlx_engine.sample.penalties import Penalties, penalised

_LEAST_LOGIT = -80.0  # below the largest. Float32 can still hold its exp, so no token's chance is 0.


class Draw(NamedTuple):
    """How to pick the token at one position."""

    options: Options
    seed: int
    position: int
    penalties: Penalties | None = None
    choices: Choices = ANY_TOKEN


@dataclass(frozen=True)
class Picks:
    """Tokens that may still be on their way. `tokens` can feed the next pass before `read` waits for them."""

    draws: Sequence[Draw]
    tokens: mx.array
    totals: mx.array
    odds: tuple[mx.array, ...]  # if any draw wants them: each one's favourite, and the three numbers of `Odds`
    alternatives: dict[int, int]  # how many, for each pick whose log-probabilities are wanted
    logprobs: tuple[mx.array, ...]  # for those, ids and their values: the token, any favourite, then the alternatives

    def read(self) -> list[Pick]:
        listed = zip(self.alternatives, *map(to_list, self.logprobs), strict=True)
        logprobs = {index: list(zip(ids, values, strict=True)) for index, ids, values in listed}
        odds = list(zip(*map(to_list, self.odds), strict=True))
        first_alternative = 2 if odds else 1

        def pick(index: int, token: int, column: int, its_odds: Odds | None = None) -> Pick:
            pairs = logprobs.get(index)
            own = [pairs[column], *pairs[first_alternative:][: self.alternatives[index]]] if pairs else None
            return Pick(token, math.isfinite(totals[index]), own, its_odds)

        picks, totals = [], to_list(self.totals)
        for index, (token, draw) in enumerate(zip(to_list(self.tokens), self.draws, strict=True)):
            its_odds = None
            if draw.choices.wants_odds and draw.choices.mask is not None:
                favourite, (picked, others, entropy) = odds[index]
                forbidden = None if draw.choices.mask[favourite] else pick(index, favourite, column=1)
                its_odds = Odds(picked, others, entropy, forbidden)
            picks.append(pick(index, token, column=0, its_odds=its_odds))
        return picks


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
        adjusted = penalised(allowed, [draw.penalties for draw in draws])
        masked, weights = _masked(adjusted, [draw.choices.mask for draw in draws]), _weights(draws)
        if weights:
            masked = masked.at[weights.rows, weights.tokens].add(weights.logs)
        tokens = _pick(masked, draws)
        odds = _odds(adjusted, masked, tokens, weights) if any(draw.choices.wants_odds for draw in draws) else ()
        asked = ((index, draw.options.logprobs) for index, draw in enumerate(draws))
        alternatives = {index: min(count, self._token_count) for index, count in asked if count is not None}
        logprobs: tuple[mx.array, ...] = ()
        if alternatives:
            wanted = mx.stack([tokens, odds[0]], axis=1) if odds else tokens[:, None]
            own, own_allowed, chosen = (_take(each, list(alternatives)) for each in (logits, allowed, wanted))
            # Always as many, since the order of equal tokens depends on how many are sought.
            top = min(MAX_LOGPROBS, self._token_count) * any(alternatives.values())
            logprobs = _logprobs(own, own_allowed, chosen, top)
        mx.async_eval(tokens, totals, odds, logprobs)
        return Picks(draws, tokens, totals, odds, alternatives, logprobs)

    def score(self, logits: mx.array, tokens: Sequence[int], alternatives: int) -> list[list[tuple[int, float]]]:
        """For each row of logits: its given token and the likeliest ones, each with its log-probability."""
        logits = logits.astype(mx.float32)
        allowed = logits if self._padding is None else logits + self._padding
        found = _logprobs(
            logits, allowed, mx.array(list(tokens), mx.uint32)[:, None], min(alternatives, self._token_count)
        )
        return [list(zip(ids, values, strict=True)) for ids, values in zip(*map(to_list, found), strict=True)]


def _odds(logits: mx.array, masked: mx.array, tokens: mx.array, weights: "_Weights | None") -> tuple[mx.array, ...]:
    """It takes exp only once, since that is slow on the CPU."""
    shifted = mx.maximum(logits - logits.max(axis=1, keepdims=True), _LEAST_LOGIT)
    chances = mx.exp(shifted)
    total = chances.sum(axis=1, keepdims=True)
    log_total = mx.log(total)
    entropy = log_total - (chances * shifted).sum(axis=1, keepdims=True) / total
    # The other tokens are summed by themselves, since a subtraction would lose what little is often left.
    others = mx.put_along_axis(chances * (masked > -mx.inf), tokens[:, None], mx.array(0.0), axis=1)
    if weights:
        others = others.at[weights.rows, weights.tokens].multiply(mx.exp(weights.logs))
    picked = mx.take_along_axis(shifted, tokens[:, None], axis=1)
    numbers = [picked - log_total, mx.log(others.sum(axis=1, keepdims=True)) - log_total, entropy]
    return logits.argmax(axis=1), mx.concatenate(numbers, axis=1)


class _Weights(NamedTuple):
    """Of all the draws together."""

    rows: mx.array
    tokens: mx.array
    logs: mx.array


def _weights(draws: Sequence[Draw]) -> _Weights | None:
    entries = [(row, *entry) for row, draw in enumerate(draws) for entry in draw.choices.weights.items()]
    return _Weights(*(mx.array(list(column)) for column in zip(*entries, strict=True))) if entries else None


def _masked(logits: mx.array, masks: Sequence[Mask | None]) -> mx.array:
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
