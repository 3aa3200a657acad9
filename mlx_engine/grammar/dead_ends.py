"""The ways of writing one value that have led nowhere, as weights on the tokens of the next try."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mlx_engine.picks import Pick


@dataclass
class Place:
    """A start of the value that some try has been through."""

    weights: dict[int, float] = field(default_factory=dict)  # for a token, the log of the probability left beneath it
    next: dict[int, "Place"] = field(default_factory=dict)


class DeadEnds:
    def __init__(self) -> None:
        self.count = 0
        self._start = Place()

    def weights_after(self, picks: Sequence[Pick]) -> dict[int, float] | None:
        """None where no try has been."""
        place = self._start if self.count else None
        for pick in picks:
            if place is None:
                break
            place = place.next.get(pick.token)
        return place.weights if place else None

    def add(self, picks: Sequence[Pick], left: float) -> bool:
        """After `picks`, only the log-probability `left` can lead anywhere. False if no way at all is left."""
        self.count += 1
        places = [self._start]
        for pick in picks:
            places.append(places[-1].next.setdefault(pick.token, Place()))
        for place, pick in zip(reversed(places[:-1]), reversed(picks), strict=True):
            assert pick.odds
            place.weights[pick.token] = left
            left = float(np.logaddexp(pick.odds.others, pick.odds.picked + left))
        return left > -np.inf
