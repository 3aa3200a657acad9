"""Matches tokens against a grammar's machine."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from mlx_engine.errors import GrammarError, SlowGrammarError
from mlx_engine.grammar.gbnf import ambiguity
from mlx_engine.grammar.gbnf.machine import Machine, Moves
from mlx_engine.grammar.gbnf.source import Gbnf
from mlx_engine.grammar.gbnf.stacks import Stacks, union
from mlx_engine.grammar.matcher import Matcher
from mlx_engine.grammar.tokens import TokenTable
from mlx_engine.grammar.trie import Table
from mlx_engine.picks import Mask

_OTHER_TOKEN = 256  # the symbol of any that the grammar does not name. The named ones follow it.
_MASKS_KEPT = 256
_STEPS_IN_A_SECOND = 100_000  # at least
_STEPS_FOR_A_ROW = 8  # of the trie's table, so that the limit on steps bounds its memory too


class GbnfMatcher(Matcher):
    """Its forks share the machine, and the masks of the latest states."""

    def __init__(self, source: Gbnf, table: TokenTable) -> None:
        super().__init__(table)
        ids = {node: table.find(*node.value) for node in source.references}
        self._symbols = {token: symbol for symbol, token in enumerate({*ids.values()}, _OTHER_TOKEN + 1)}
        any_token = (2 ** (1 + len(self._symbols)) - 1) << _OTHER_TOKEN
        members = {node: (1 << self._symbols[token]) ^ any_token * node.value[1] for node, token in ids.items()}
        self._machine = Machine(source, members)
        self._source, self._state = source, self._machine.start(source.start)
        self._packed_mask = lru_cache(_MASKS_KEPT)(partial(_packed_mask, self._machine, table, self._symbols))

    def prepare(self) -> None:
        self._longest_reply = ambiguity.longest_reply(self._source, self._machine, self._packed_mask)
        if self._longest_reply != 0:
            super().prepare()

    @property
    def is_satisfied(self) -> bool:
        return self._state.can_end

    def count_allowed(self, tokens: list[int], patience: float = -1) -> int:
        if patience < 0:
            return self._walk(tokens)[0]
        if not self._machine.lock.acquire(timeout=patience):
            return 0
        try:
            return self._walk(tokens, int(patience * _STEPS_IN_A_SECOND))[0]
        except SlowGrammarError:
            return 0
        finally:
            self._machine.lock.release()

    def _is_stopped(self) -> bool:
        with self._machine.working():
            return not self._machine.moves(self._state)

    def _accept(self, token: int) -> None:
        if not self._accept_prefix([token]):
            raise GrammarError(f"The constraint could not be followed: it does not allow the token {token}.")

    def _accept_prefix(self, tokens: list[int]) -> int:
        count, self._state = self._walk(tokens)
        return count

    def _next_rows(self) -> Mask:
        with self._machine.working():
            state = self._machine.alike_for(self._state, self.table.trie.depth)
            return np.unpackbits(self._packed_mask(state), count=self.table.rows).view(np.bool_)

    def _walk(self, tokens: list[int], steps: int | None = None) -> tuple[int, Stacks]:
        """How many are allowed, and the state after those."""
        machine, state = self._machine, self._state
        with machine.working(steps):
            for count, token in enumerate(tokens):
                readings: list[Sequence[int]] = [self.table.text(token)]
                if self._symbols and self.table.is_written[token]:
                    readings.append([self._symbols.get(token, _OTHER_TOKEN)])
                targets = {target for symbols in readings if symbols and (target := machine.after(state, symbols))}
                if not targets:
                    return count, state
                state = targets.pop() if len(targets) == 1 else machine.run(union, frozenset(targets))
        return len(tokens), state


def _new_table(machine: Machine) -> Table[Stacks]:
    def moves(state: Stacks) -> Moves:
        machine.spend(_STEPS_FOR_A_ROW)
        return machine.moves(state)

    return Table(moves)


def _packed_mask(machine: Machine, table: TokenTable, symbols: dict[int, int], state: Stacks) -> NDArray[np.uint8]:
    allowed = table.trie.allowed(state, machine.kept(_new_table))
    coming = sum(members for members, _ in machine.moves(state))
    if coming >> _OTHER_TOKEN:
        whole = table.is_written & bool(coming >> _OTHER_TOKEN & 1)
        for token, symbol in symbols.items():
            whole[token] = table.is_written[token] and coming >> symbol & 1
        allowed |= whole
    return np.packbits(allowed)
