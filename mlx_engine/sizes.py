"""Byte counts as people write and read them."""

import re

from mlx_engine.errors import InvalidRequestError

_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(name: str, size: int | str) -> int:
    """Bytes from a count, or from text such as "2GB" (powers of 1000) or "512MiB" (of 1024)."""
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise InvalidRequestError(f'{name} must be a number of bytes or text such as "2GB", not {size!r}.')


def format_size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
