"""A grammar in llguidance's Lark dialect, which every kind of constraint is written in."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from mlx_engine.errors import GrammarError

# Left to force text, llguidance would allow only one way of cutting it into tokens; llama.cpp allows all.
NO_FORCING = '%llguidance {"no_forcing": true}'
# Starts a rule's last alternative where it is one that a model should not be pushed into: see trial.py.
DETOUR = "\n  | "
TEXT = "/(?s:.*)/"
# Gemma 4 puts no quotes around a key. It ends at the first colon that a whole value, or an opening, follows.
BARE_KEY_END = r":(?=[{\[]|\Z|(?:true|false|null|-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)[,}])"


@dataclass(frozen=True)
class TokenReference:
    rule: str
    id_or_name: int | str
    negated: bool
    is_contested: bool  # a character could stand in its place

    @property
    def spelling(self) -> str:
        return self.id_or_name if isinstance(self.id_or_name, str) else f"<[{self.id_or_name}]>"

    def __str__(self) -> str:
        return "!" * self.negated + self.spelling


@dataclass(frozen=True)
class Lark:
    """A grammar that lacks only the ids of its token references."""

    text: str
    tokens: tuple[TokenReference, ...] = ()
    slow_rule: str | None = None  # the user's name for one that gets slower with every character

    @property
    def allows_any_tokens(self) -> bool:
        return NO_FORCING in self.text.splitlines()[:2]

    @property
    def token_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(token.spelling for token in self.tokens))

    def without_detours(self) -> "Lark":
        return replace(self, text=re.sub(f"{re.escape(DETOUR)}.*", "", self.text))

    def as_rule(self, name: str) -> str:
        """The text with its start renamed, to be part of a larger grammar."""
        return re.sub("^start:", f"{name}:", self.text, count=1, flags=re.MULTILINE)

    def by_spelling(self) -> "Lark":
        return Lark(self.text, tuple(replace(token, id_or_name=token.spelling) for token in self.tokens))

    def with_tokens(self, spell: Callable[[TokenReference], str]) -> str:
        rules = {spell(token): token for token in self.tokens}
        if len(rules) < len(self.tokens):
            raise GrammarError("The grammar gives one token both by id and by name. Use one of the two.")
        return "\n".join([self.text, *(f"{token.rule}: {ids}" for ids, token in rules.items())])


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def contested(token: TokenReference) -> GrammarError:
    return GrammarError(
        f"{token} can match ordinary text at a point where a character rule can too, which cannot be "
        "enforced exactly. Use only tokens there, or only characters."
    )
