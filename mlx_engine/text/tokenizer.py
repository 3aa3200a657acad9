"""The public tokenizer: lossless, or a loud error."""

import os
import reprlib
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any, Self

from mlx_engine.errors import EngineError, InvalidRequestError, LossyEncodingError, UnmappedTokenError
from mlx_engine.files import ModelFiles
from mlx_engine.request import Prompt
from mlx_engine.text.encoder import Encoder
from mlx_engine.text.messages import Message, Messages, check_messages
from mlx_engine.text.scored import LLAMA2C_CONFIG
from mlx_engine.text.sources import read_tokenizer, tokenizer_filename
from mlx_engine.text.stream import TextStream
from mlx_engine.text.template import ChatTemplate, read_template
from mlx_engine.text.vocabulary import Vocabulary

# Checkpoints often leave these out of their EOS ids, and then run on into the next turn.
_TURN_ENDS = ("<end_of_turn>", "<turn|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|tool_response>")


class Tokenizer:
    """A model's vocabulary and chat template. Needs no weights, and is safe to share between threads."""

    def __init__(self, files: ModelFiles) -> None:
        self._name = files.name
        filename = tokenizer_filename(files)
        try:
            source, spec, config = read_tokenizer(files, filename)
            template = (None if config is LLAMA2C_CONFIG else read_template(files, config)) or ""
            named = _named_tokens(config)
            self.vocabulary = Vocabulary(spec, template)
            self._encoder = Encoder(source, spec, self.vocabulary)
        except EngineError:
            raise
        except Exception as error:  # `tokenizers` raises plain Exception
            raise files.damaged(filename, error) from error
        self.chat_template_source = template
        self._template = ChatTemplate(template, named, self._encoder.aliases) if template else None
        ids, controls = self.vocabulary.ids, self.vocabulary.controls
        ends = [named.get("eos_token"), *(token for token in _TURN_ENDS if token in controls)]
        self.eos_ids = frozenset(ids[token] for token in ends if token in ids)
        self.bos_id = self._find_bos(named, bool(config.get("add_bos_token")) or "bos_token" in template)

    @classmethod
    def load(cls, source: str | os.PathLike[str], *, revision: str | None = None) -> Self:
        """From a Hub id, a folder, or a tokenizer.json, tokenizer.model or llama2.c tokenizer file."""
        return cls(ModelFiles.locate(source, revision, needs="tokenizer.json"))

    def __len__(self) -> int:
        return len(self.vocabulary)

    def id_to_token(self, token_id: int) -> str:
        return self.vocabulary.tokens[self.vocabulary.check(token_id)] or ""

    def id_to_bytes(self, token_id: int) -> bytes:
        return self.vocabulary.bytes[self.vocabulary.check(token_id)]

    def token_to_id(self, token: str) -> int:
        if token not in self.vocabulary.ids:
            raise UnmappedTokenError(
                f"{token!r} is not a token in this vocabulary of {len(self)}. For text, use `encode`."
            )
        return self.vocabulary.ids[token]

    def encode(self, text: str) -> list[int]:
        """Plain text: no BOS, and what looks like a control token is spelt out."""
        return self._encoder.encode(_checked_text(text))

    def encode_exactly(self, text: str) -> list[int]:
        """Plain text in the middle of other text: no normalisation, and no first space added."""
        return self._encoder.spell(text, text)

    def encode_raw(self, text: str) -> list[int]:
        """A raw prompt: control tokens are read as such, after exactly one BOS where the model uses one."""
        return self._with_bos(self._encoder.encode(self._encoder.aliases.apply(_checked_text(text))))

    def encode_chat(self, messages: Messages) -> list[int]:
        """A conversation through the model's template, ending in the generation prompt."""
        checked = check_messages(messages)
        if "tool" not in self.chat_template_source and any(m["role"] == "tool" or "tool_calls" in m for m in checked):
            raise InvalidRequestError("This template has no tool messages. `Engine.chat` writes them out as text.")
        return self._encode_messages(checked, {})

    def decode(self, ids: Iterable[int], *, continuation: bool = False) -> str:
        """The text of `ids`. A `continuation` keeps a first space that Llama 2's `encode` would have added."""
        stream = self.stream(continuation=continuation)
        return "".join(map(stream.push, ids)) + stream.flush()

    def stream(self, *, continuation: bool = False) -> TextStream:
        """Decodes one id at a time: `push` each, then `flush`."""
        return TextStream(self.id_to_bytes, self._encoder.adds_space and not continuation)

    def chat_prompt(self, messages: list[Message], variables: dict[str, Any], find_branches: bool) -> Prompt:
        """`encode_chat`, and on request the places where a later prompt is likely to differ."""
        ids = self._encode_messages(messages, variables)
        if not find_branches:
            return Prompt(ids)

        def shared_with(other: list[Message]) -> int | None:
            try:
                theirs = self._encode_messages(other, variables | {"add_generation_prompt": False})
            except InvalidRequestError:
                return None  # only a hint: the real conversation was accepted
            return sum(takewhile(bool, map(eq, ids, theirs)))

        system = [message for message in messages[:1] if message["role"] == "system"]
        has_preamble = system or variables.get("tools")
        system_end = shared_with([*system, {"role": "user", "content": ""}]) if has_preamble else None
        return Prompt(ids, system_end, shared_with(messages))

    @property
    def has_system_role(self) -> bool:
        return self._template is not None and self._template.has_system_role

    @cached_property
    def longest_token_bytes(self) -> int:
        return max(map(len, self.vocabulary.bytes))

    def _encode_messages(self, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        if self._template is None:
            raise InvalidRequestError(
                f"{self._name} has no chat template. Use `complete` (`generate --raw`), or an instruct model."
            )
        try:
            return self._with_bos(self._encoder.encode(self._template.render(messages, variables)))
        except LossyEncodingError:
            for index, message in enumerate(messages):  # an offset in the rendered prompt helps nobody
                try:
                    self.encode(message["content"])
                except LossyEncodingError as error:
                    raise LossyEncodingError(f"messages[{index}]: {error}") from None
            raise

    def _with_bos(self, ids: list[int]) -> list[int]:
        if self.bos_id is None:
            return ids
        start = next((index for index, token_id in enumerate(ids) if token_id != self.bos_id), len(ids))
        return [self.bos_id, *ids[start:]]

    def _find_bos(self, named: dict[str, str], is_used: bool) -> int | None:
        if is_used and named.get("bos_token") in self.vocabulary.ids:
            return self.vocabulary.ids[named["bos_token"]]
        return next((i for i in self._encoder.leading_ids[:1] if i not in self.eos_ids), None)


def _checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"The text must be a string, not {reprlib.repr(text)}.")
    return text


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """bos_token and its like, each stored as a string or as an object with `content`."""
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    contents = {name: value.get("content") if isinstance(value, dict) else value for name, value in entries.items()}
    return {name: content for name, content in contents.items() if isinstance(content, str)}
