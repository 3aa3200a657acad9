"""The ways of writing one value that have led nowhere, as weights on the tokens of the next try."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mlx_engine.picks import Pick


@dataclass
class _Node:
    """A start of the value that some try has been through."""

    weights: dict[int, float] = field(default_factory=dict)  # for a token, the log of the probability left beneath it
    next: dict[int, "_Node"] = field(default_factory=dict)


class DeadEnds:
    def __init__(self) -> None:
        self.count = 0
        self._start = _Node()

    def weights_after(self, picks: Sequence[Pick]) -> dict[int, float] | None:
        """None where no try has been."""
        node = self._start if self.count else None
        for pick in picks:
            if node is None:
                break
            node = node.next.get(pick.token)
        return node.weights if node else None

    def add(self, picks: Sequence[Pick], left: float) -> bool:
        """After `picks`, only the log-probability `left` can lead anywhere. False if no way at all is left."""
        self.count += 1
        nodes = [self._start]
        for pick in picks:
            nodes.append(nodes[-1].next.setdefault(pick.token, _Node()))
        for node, pick in zip(reversed(nodes[:-1]), reversed(picks), strict=True):
            assert pick.odds
            node.weights[pick.token] = left
            left = float(np.logaddexp(pick.odds.others, pick.odds.picked + left))
        return left > -np.inf
