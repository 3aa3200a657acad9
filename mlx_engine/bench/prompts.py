"""The benchmark's prompts. They are model-written, and were fixed before anything was measured."""

import itertools
import random
from collections.abc import Iterable
from typing import TypeVar

from mlx_engine.text.tokenizer import Tokenizer

T = TypeVar("T")

PROSE = (
    "Explain why the sky is blue, in a few paragraphs.",
    "Write a short story about a lighthouse keeper.",
    "What should I consider before adopting a dog?",
    "Describe how a bill of exchange worked in medieval trade.",
    "Compare trains and planes for a long journey.",
)


def take(cases: Iterable[T], count: int) -> list[T]:
    return list(itertools.islice(itertools.cycle(cases), count))


def filler(tokenizer: Tokenizer, length: int, seed: int) -> list[int]:
    """`length` ids of shuffled words, for rows in which only the length matters."""
    words = " ".join(PROSE).split()
    return tokenizer.encode_raw(" ".join(random.Random(seed).choices(words, k=length)))[:length]
