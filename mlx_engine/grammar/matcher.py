"""llguidance's matcher over our byte table, with its silent error states made loud."""

import contextlib
import copy
import math
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from mlx_engine.errors import GrammarError, LossyEncodingError, SlowGrammarError, one_line
from mlx_engine.grammar.lark import Lark, TokenReference, contested
from mlx_engine.text.tokenizer import TextTokenizer

Mask = NDArray[np.bool_]  # true for each token that may come next

_STACK_BYTES = 512 * 2**20  # address space: only the part that is used takes memory
_MOST_FORCED_BYTES = 256
_MOST_PIECES = 32
_AT_ONCE = 8  # tokens for one call, which holds the GIL
_stack_size_lock = threading.Lock()


def _limits(lark: Lark) -> LLParserLimits:
    return LLParserLimits(
        max_items_in_row=50_000,
        # GBNF that had to be split into characters makes items for every token of the vocabulary.
        step_max_items=50_000_000 if lark.allows_any_tokens else 100_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=10_000_000,
        verbose_errors=False,
    )


def _on_deep_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    """llguidance compiles recursively, and a long chain of rules or $refs would overflow a usual stack."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                built = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return built.result()


class TokenTable:
    """A vocabulary as llguidance sees it. Characters never match a control token; only a reference does."""

    def __init__(
        self,
        table: Sequence[bytes],
        control_ids: Collection[int],
        eos_ids: Collection[int],
        encode: Callable[[str], list[int]],
        find: Callable[[str], int | None],
        marker_ids: Collection[int] = (),
    ) -> None:
        """`marker_ids` are the control tokens that a model may also mean as text."""
        self.rows = len(table)
        self.eos_ids = [token for token in eos_ids if 0 <= token < self.rows]
        self.bytes, self.encode = table, encode
        self.unwritten = [row for row, data in enumerate(table) if not data]
        self._control_ids, self._find = control_ids, find
        self._matching: dict[bytes, NDArray[np.intp]] = {}
        markers = (row for row in marker_ids if row < self.rows and table[row] and row not in eos_ids)
        self.spellings = {row: ids for row in markers if (ids := encode(table[row].decode()))}
        self.markers = {table[row].decode(): row for row in self.spellings}
        # 0xFF is llguidance's mark for a control token, and is never part of UTF-8.
        tokens = [b"" if data.startswith(b"\xff") else data for data in table]
        # It gets an EOS of its own, past the model's rows. `Matcher.mask` allows the real ones.
        self.backend = LLTokenizer(
            _Wrapper(
                is_tokenizer_wrapper=True,
                tokens=[*tokens, b"<end>"],
                special_token_ids=[*control_ids, *self.eos_ids, self.rows],
                eos_token_id=self.rows,
                bos_token_id=None,
                encode=encode,
            )  # type: ignore[arg-type]
        )

    @classmethod
    def of_model(
        cls, tokenizer: TextTokenizer, rows: int, eos_ids: Collection[int], suppressed: frozenset[int] = frozenset()
    ) -> Self:
        vocabulary = tokenizer.vocabulary

        def encode(text: str) -> list[int]:
            try:
                return ids if suppressed.isdisjoint(ids := tokenizer.encode_exactly(text)) else []
            except LossyEncodingError:
                return []  # nothing is forced, and the mask then shows that no token fits

        table = vocabulary.bytes[:rows] + [b""] * (rows - len(vocabulary))
        for token in suppressed:
            table[token] = b""
        return cls(table, vocabulary.control_ids, eos_ids, encode, vocabulary.ids.get, vocabulary.marker_ids)

    @classmethod
    @lru_cache(maxsize=8)
    def of_bytes(cls, names: tuple[str, ...] = ()) -> Self:
        """The 256 bytes, then a control token for each name."""
        ids = {name: 256 + index for index, name in enumerate(names)}
        table = [bytes([byte]) for byte in range(256)] + [name.encode() for name in names]
        return cls(table, ids.values(), (), lambda text: list(text.encode()), ids.get)

    def matching(self, pattern: bytes) -> NDArray[np.intp]:
        """The tokens whose bytes match it in full."""
        if pattern not in self._matching:
            matches = re.compile(pattern, re.DOTALL).fullmatch
            self._matching[pattern] = np.flatnonzero([bool(matches(data)) for data in self.bytes])
        return self._matching[pattern]

    def spell(self, token: TokenReference) -> str:
        found = self._find(token.id_or_name) if isinstance(token.id_or_name, str) else token.id_or_name
        if found is None or found >= self.rows:
            raise GrammarError(f"The grammar's {token} is not a token of this model, which has {self.rows}.")
        if token.negated:
            return "<[^" + ",".join(map(str, sorted({found, *self.eos_ids, self.rows}))) + "]>"
        if not self.bytes[found]:
            raise GrammarError(f"The grammar's {token} is a token that this model never writes.")
        if found in self.eos_ids:
            raise GrammarError(f"The grammar's {token} ends a reply. Leave it out: the grammar's end does that.")
        if token.is_contested and found not in self._control_ids:
            raise contested(token)
        return f"<[{found}]>"


class _Wrapper(SimpleNamespace):
    def __call__(self, text: str) -> Any:
        return self.encode(text)


@dataclass
class _Lexer:
    """Stands for llguidance's, which all forks of a matcher share."""

    # Most calls would wait for its own lock with the GIL held, and so freeze the process.
    lock: Any = field(default_factory=threading.RLock)
    is_full: bool = False  # of states, after which it refuses valid text


class Matcher:
    """One reply's place in a grammar."""

    def __init__(self, lark: Lark, table: TokenTable) -> None:
        self.table, self._lark = table, lark
        self._knows_forced_text = not (lark.tokens or lark.allows_any_tokens)
        self._unwritten = table.unwritten if any(token.negated for token in lark.tokens) else []
        self._mask: Mask | None = None
        self._is_fork = False
        self.plain: Matcher | None = None  # the same grammar without its detours, where it has any
        self._compile()

    @classmethod
    def of_bytes(cls, lark: Lark) -> Self:
        """With no model, each token reference stands for its own spelling."""
        return cls(lark.by_spelling(), TokenTable.of_bytes(lark.token_names))

    def fork(self) -> Self:
        """The matcher that was compiled stays at the start, so it can replace a lexer that is full."""
        if self._lexer.is_full and not self._is_fork:
            self._compile()
        twin = copy.copy(self)
        twin._backend, twin._is_fork = twin._backend.deep_copy(), True
        return twin

    @property
    def is_satisfied(self) -> bool:
        with self._lexer.lock:
            return self._backend.is_accepting()

    def is_finished(self, thorough: bool = False) -> bool:
        """Satisfied, with no way to go on. Sometimes only the next mask shows that: `thorough` computes it."""
        if thorough and self.is_satisfied and not self._backend.is_stopped():
            return int(self._next_rows().sum()) == 0
        return self._backend.is_stopped()

    def mask(self) -> Mask:
        """True for each row that may come next."""
        if self._mask is None:
            allowed = self._next_rows()
            allowed[self._unwritten] = False
            allowed[self.table.eos_ids] = self.is_satisfied
            if not allowed.any():
                raise GrammarError("No token of this model can continue the constrained reply.")
            self._mask = allowed
        return self._mask

    def forced_tokens(self, most: int) -> list[int]:
        """Likely tokens for the text that must come next."""
        if self._knows_forced_text:
            with self._lexer.lock:
                text = self._backend.compute_ff_bytes()[:_MOST_FORCED_BYTES].decode(errors="ignore")
            return self.table.encode(text)[:most] if text else []
        # Elsewhere that call would write out any length of text, and it trips over token references.
        forced: list[int] = []
        walker = self
        with contextlib.suppress(GrammarError):
            while len(forced) < most and (token := walker._longest_of_one_text()) is not None:
                walker = walker if forced else self.fork()
                walker.accept(token)
                forced.append(token)
        return forced

    def accept(self, token: int) -> None:
        self._mask = None
        with self._lexer.lock:
            self._backend.consume_token(token)
        self._check("The constraint could not be followed")

    def allows(self, token: int) -> bool:
        return bool(self.count_allowed([token]) if self._mask is None else self._mask[token])

    def count_allowed(self, tokens: list[int], patience: float = -1) -> int:
        """How many of `tokens` could come next. 0 if another fork is busy for over `patience` seconds."""
        if not self._lexer.lock.acquire(timeout=patience):
            return 0
        try:
            return self._backend.validate_tokens(tokens)
        finally:
            self._lexer.lock.release()

    def accept_prefix(self, tokens: list[int], deadline: float = math.inf) -> int:
        """Takes as many of `tokens` as the grammar allows, and says how many. `deadline` is in the thread's time."""
        self._mask, count = None, 0
        for start in range(0, len(tokens), _AT_ONCE):
            if time.thread_time() > deadline:
                raise SlowGrammarError.since("Checking a text against the grammar takes over its time limit")
            with self._lexer.lock:
                count += self._backend.try_consume_tokens(tokens[start : start + _AT_ONCE])
            self._check("The constraint could not be followed")
            if count < start + _AT_ONCE:
                break
        return count

    def _compile(self) -> None:
        source, limits = self._lark.with_tokens(self.table.spell), _limits(self._lark)
        self._backend = _on_deep_stack(lambda: LLMatcher(self.table.backend, source, log_level=0, limits=limits))
        self._lexer = _Lexer()
        self._check("The constraint cannot be compiled")

    def _longest_of_one_text(self) -> int | None:
        """The longest allowed token, if all the others are only shorter pieces of it."""
        if self.is_satisfied or np.count_nonzero(self.mask()) > _MOST_PIECES:
            return None
        spelt = self.table.bytes
        *others, longest = sorted(map(int, np.flatnonzero(self.mask())), key=lambda token: len(spelt[token]))
        return longest if all(spelt[longest].startswith(spelt[other]) for other in others) else None

    def _next_rows(self) -> Mask:
        with self._lexer.lock:
            bits = np.frombuffer(self._backend.compute_bitmask(), np.uint8)
        self._check("No token of this model can continue the constrained reply")
        return np.unpackbits(bits, count=self.table.rows, bitorder="little").view(np.bool_)

    def _check(self, problem: str) -> None:
        self._lexer.is_full |= "too many states" in self._backend.get_error()
        if self._lexer.is_full:
            raise GrammarError(f"{problem}: it has needed too many lexer states. Ask again, or simplify it.")
        # An error state looks like a normal stop unless it is asked about.
        if self._backend.is_error():
            # Its messages start with a place in our translation, and end with a dump of it.
            reason = re.sub(
                r"^at \d+\(\d+\): |\n +\d+ \|.*|<state>.*|<non-verbose/>",
                "",
                self._backend.get_error(),
                flags=re.DOTALL,
            )
            raise GrammarError(f"{problem}: {one_line(reason)}")
