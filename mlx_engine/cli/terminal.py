"""Text that reaches a terminal stays text."""

import sys

# Each control character but tab and newline becomes its Unicode picture, or an escape where it has none.
_PICTURES = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},
    0x7F: "\u2421",
    **{code: f"\\x{code:02x}" for code in range(0x80, 0xA0)},
}


def printable(text: str) -> str:
    return text.translate(_PICTURES)


def note(text: str) -> None:
    """A line for the person at the terminal. Results go to stdout; all else comes here."""
    print(printable(text), file=sys.stderr, flush=True)
