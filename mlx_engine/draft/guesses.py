"""One sequence's guesses at its next tokens, each with its chance of being right."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from operator import mul
from typing import NamedTuple

from mlx_engine.draft.lookup import SuffixIndex

LONGEST_DRAFT = 16
_LEAST_CHANCE = 0.15  # below this a guess repays no device's cost
_INDEXED_PROMPT = 32_768
# The chance that a match goes on, by the bit length of its length. Each reply then learns its own.
_MATCH_PRIORS = (0.0, 0.1, 0.3, 0.6, 0.8, 0.92)


class Rate:
    """A recent success rate that starts from a prior."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._weight = 4.0

    def record(self, is_hit: bool) -> None:
        self._weight = min(self._weight + 1, 24)
        self.value += (is_hit - self.value) / self._weight


class Offer(NamedTuple):
    """`chances[i]` is that of tokens 0 to i all being right."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()

    @classmethod
    def of(cls, tokens: Sequence[int], rates: Sequence[float]) -> "Offer":
        chances = list(takewhile(lambda chance: chance >= _LEAST_CHANCE, accumulate(rates, mul)))
        return cls(list(tokens[: len(chances)]), chances)


class Guesser:
    """Scores each source against every token that arrives, so it learns even while no draft is being run."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._index = SuffixIndex(tokens[-_INDEXED_PROMPT:])
        self._match_rates = [Rate(prior) for prior in _MATCH_PRIORS]
        # The last forced token is less sure: the model may join its text to what follows.
        self._inner_rate, self._last_rate = Rate(0.95), Rate(0.6)
        self._forced: Sequence[int] = ()
        self.tokens_since_forced = LONGEST_DRAFT

    def observe(self, token: int, forced_next: Sequence[int]) -> None:
        """Takes the token that was picked, and the tokens of the text that a grammar forces after it."""
        length, end = self._index.longest_match()
        if length:
            self._match_rate(length).record(self._index.tokens[end] == token)
        if self._forced:
            (self._inner_rate if len(self._forced) > 1 else self._last_rate).record(self._forced[0] == token)
        self._index.add(token)
        self._forced = forced_next
        self.tokens_since_forced = 0 if forced_next else self.tokens_since_forced + 1

    def offer(self) -> Offer:
        length, _ = self._index.longest_match()
        best = Offer()
        if self._match_rate(length).value >= _LEAST_CHANCE:
            rates = [self._match_rate(length + index).value for index in range(LONGEST_DRAFT)]
            best = Offer.of(self._index.continuation(LONGEST_DRAFT), rates)
        if self._forced:
            rates = [self._inner_rate.value] * (len(self._forced) - 1) + [self._last_rate.value]
            forced = Offer.of(self._forced, rates[:LONGEST_DRAFT])
            if sum(forced.chances) > sum(best.chances) or best.tokens[:1] != forced.tokens[:1]:
                return forced
        return best

    def _match_rate(self, length: int) -> Rate:
        return self._match_rates[min(length.bit_length(), len(_MATCH_PRIORS) - 1)]
