"""A model as its small files describe it. Opening one fetches and reads no weights."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from mlx_engine.errors import InvalidRequestError, ModelLoadError, VocabularyMismatchError
from mlx_engine.files import ModelFiles
from mlx_engine.model.config import Architecture
from mlx_engine.model.llama2c import Llama2cFile
from mlx_engine.request import model_defaults
from mlx_engine.text.tokenizer import Tokenizer

Source = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    files: ModelFiles
    architecture: Architecture
    generation_config: dict[str, Any]
    llama2c: Llama2cFile | None = None

    @classmethod
    def open(cls, source: Source, revision: str | None = None) -> Self:
        return cls.of(ModelFiles.locate(source, revision))

    @classmethod
    def of(cls, files: ModelFiles) -> Self:
        if files.file:
            llama2c = Llama2cFile.open(files.folder / files.file)
            return cls(files, Architecture.read(files.name, llama2c.config), {}, llama2c)
        architecture = Architecture.read(files.name, files.read_json("config.json"))
        return cls(files, architecture, files.read_json("generation_config.json", optional=True))

    def fetch_weights(self) -> None:
        """Downloads them if need be, and checks that they are whole."""
        _ = self.has_head

    @cached_property
    def has_head(self) -> bool:
        """Whether the output head is stored apart from the embedding. It needs the weights' files."""
        if self.llama2c:
            return self.llama2c.has_classifier
        return any(name.endswith("lm_head.weight") for name in self.files.weights())

    def open_tokenizer(self, given: Source | Tokenizer | None = None) -> Tokenizer:
        if given is not None:
            return given if isinstance(given, Tokenizer) else Tokenizer.load(given)
        if not self.llama2c:
            return Tokenizer(self.files)
        if not (beside := self.files.folder / "tokenizer.bin").exists():
            raise ModelLoadError(f"There is no tokenizer.bin beside {self.files.name}. Give its path as the tokenizer.")
        return Tokenizer.load(beside)

    def padding_rows(self, tokenizer: Tokenizer) -> list[int]:
        """The rows that have no token. Raises if the tokenizer does not belong to the weights."""
        if self.llama2c and len(tokenizer) != self.architecture.rows:
            raise VocabularyMismatchError(
                f"The tokenizer has {len(tokenizer)} entries and {self.files.name} has {self.architecture.rows}. "
                "Use the tokenizer that it was trained with."
            )
        return tokenizer.vocabulary.rows_without_tokens(self.architecture.rows)

    def eos_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        configs = (self.architecture.raw, self.architecture.text, self.generation_config)
        values = [config.get("eos_token_id") for config in configs]
        flat = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
        return tokenizer.eos_ids | {entry for entry in flat if isinstance(entry, int)}

    def sampling_defaults(self) -> dict[str, Any]:
        try:
            return model_defaults(self.generation_config)
        except InvalidRequestError as error:
            raise ModelLoadError(f"In the generation_config.json of {self.files.name}, {error}") from None
