"""A class of characters as the bytes that spell them, since a token may end within a character."""

from collections import defaultdict
from functools import lru_cache

from mlx_engine.grammar.gbnf import nodes
from mlx_engine.grammar.gbnf.nodes import Node, Ranges

# For each length: its first and last code points, and the lowest first byte.
_LENGTHS = ((0, 0x7F, 0), (0x80, 0x7FF, 0xC0), (0x800, 0xFFFF, 0xE0), (0x10000, nodes.MAX_CODE_POINT, 0xF0))


def as_bytes(chars: Node) -> Node:
    return nodes.choice(
        _spelt(tuple((max(low, first), min(high, last)) for low, high in chars.value), lowest_byte, more)
        for more, (first, last, lowest_byte) in enumerate(_LENGTHS)
    )


@lru_cache(maxsize=1024)
def _spelt(ranges: Ranges, lowest_byte: int, more: int) -> Node:
    """One byte chooses a block of the numbers, and `more` bytes of six bits each choose within it."""
    size, within = 64**more, defaultdict(list)
    for low, high in ranges:
        for block in range(low // size, high // size + 1) if low <= high else ():
            within[block].append((max(low - block * size, 0), min(high - block * size, size - 1)))
    first_bytes: dict[Ranges, int] = defaultdict(int)
    for block, rest in within.items():
        first_bytes[tuple(rest)] |= 1 << lowest_byte + block
    return nodes.choice(
        nodes.sequence([nodes.one_byte(members), _spelt(rest, 0x80, more - 1) if more else nodes.EMPTY])
        for rest, members in first_bytes.items()
    )
