"""Finds a grammar that can split plain words in so many ways that its masks would become too slow.

No analysis finds all ambiguity, and nearly all of it is harmless. So each rule is tried on made-up words, with a mask
now and then. A sound rule soon settles into states that cost nothing new.
"""

import random
import string
from collections.abc import Callable
from functools import lru_cache

from mlx_engine.errors import SlowGrammarError
from mlx_engine.grammar.gbnf.machine import Machine
from mlx_engine.grammar.gbnf.source import Gbnf
from mlx_engine.grammar.gbnf.stacks import END, Stacks

_STAGES = (32, 64, 128, 256, 512, 1024)  # lengths of text in bytes
_BYTES_IN_A_TOKEN = 4
_SETTLED_STEPS = 20  # for a byte
_STEPS_FOR_A_STAGE, _STEPS_IN_ALL = 120_000, 250_000
# About as common as in English. Any other byte has 1.
_WEIGHTS = dict.fromkeys(string.ascii_lowercase.encode(), 20) | dict.fromkeys(b"etaoinsr", 80) | {ord(" "): 200}


def longest_reply(source: Gbnf, machine: Machine, mask: Callable[[Stacks], object]) -> int | None:
    """In tokens. None if no length is too slow."""
    allowance = _STEPS_FOR_A_STAGE + machine.extra_steps
    chance, length, end = random.Random(0), 0, machine.steps + _STEPS_IN_ALL
    try:
        with machine.working(allowance):
            mask(machine.start(source.start))
        for rule in (part for part in source.parts if part.kind == "rule"):
            state, length = machine.start(rule), 0
            for stage in _STAGES:
                with machine.working(allowance):
                    settled = machine.steps + _SETTLED_STEPS * (stage - length)
                    for _ in range(stage - length):
                        state = _after_a_byte(machine, state, chance)
                    if machine.steps < settled:
                        break
                    if length:  # a rule's first bytes are always new
                        mask(state)
                length = stage
                if machine.steps > end:
                    return None
    except SlowGrammarError:
        return length // _BYTES_IN_A_TOKEN
    return None


def _after_a_byte(machine: Machine, state: Stacks, chance: random.Random) -> Stacks:
    moves = [(symbols, target) for symbols, target in machine.moves(state) if target is not END]
    if not moves:
        return END
    return max(moves, key=lambda move: chance.random() ** (1 / _weight(move[0])))[1]


@lru_cache(maxsize=1024)
def _weight(symbols: int) -> int:
    return sum(_WEIGHTS.get(symbol, 1) for symbol in range(symbols.bit_length()) if symbols >> symbol & 1)
