"""How one model marks its reasoning and its tool calls, as its template and its vocabulary show."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from mlx_engine.chat.formats.calling import Calling
from mlx_engine.chat.formats.gemma import Gemma
from mlx_engine.chat.formats.harmony import Harmony
from mlx_engine.chat.formats.llama import Llama, Llama4
from mlx_engine.chat.formats.mistral import Ministral, Mistral
from mlx_engine.chat.formats.tagged import TAGGED
from mlx_engine.chat.formats.xml import Xml

# The first that a template is found to use is its own.
_CALLINGS = (Harmony(), Gemma(), Xml(), TAGGED, Llama4(), Llama(), Ministral(), Mistral())


@dataclass(frozen=True)
class Thinking:
    """A reply may start: opening, label, reasoning, closing, gap."""

    opening: str
    label: str
    closing: str
    gap: str


_THINK = Thinking("<think>", "", "</think>", "\n\n")
_GEMMAS = Thinking("<|channel>", "thought", "<channel|>", "")
_MISTRALS = Thinking("[THINK]", "", "[/THINK]", "")


@dataclass(frozen=True)
class Dialect:
    thinking: Thinking
    can_think: bool  # whether its vocabulary or its template shows that it does. Others may think all the same.
    calling: Calling
    is_native: bool  # whether the template knows of tools; if not, the prompt describes them
    tokens: frozenset[str]  # the markers that are control tokens, not text

    @classmethod
    def of(cls, template: str, controls: Collection[str]) -> Self:
        thinking = _GEMMAS if _GEMMAS.opening in controls and _GEMMAS.closing in controls else _THINK
        if _MISTRALS.opening in template:  # those that cannot think have the tokens too
            thinking = _MISTRALS
        native = next((calling for calling in _CALLINGS if calling.is_in(template, controls)), None)
        calling, markers = native or TAGGED, (thinking.opening, thinking.closing)
        can_think = calling.has_channels or any(marker in controls or marker in template for marker in markers)
        tokens = frozenset(marker for marker in (*calling.markers, *markers) if marker in controls)
        return cls(thinking, can_think, calling, native is not None, tokens)
