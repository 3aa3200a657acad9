"""The settings of `load`, checked. The commands make their flags from this list."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

from mlx_engine.errors import InvalidRequestError
from mlx_engine.request import check_number

Source = str | os.PathLike[str]
_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_OF_THE_MACHINE = (
    *("dtype", "kv_budget", "kv_bits", "prefix_budget", "prefix_cache", "cache_dir", "cache_dir_budget"),
    *("max_running", "speculate", "wire_memory"),
)


def _setting(default: Any, kind: type, meaning: str, choices: tuple[Any, ...] = ()) -> Any:
    """`kind` is its type on a command line."""
    return field(default=default, metadata={"kind": kind, "help": meaning, "choices": choices})


@dataclass(frozen=True)
class Settings:
    model: Source | None = _setting(
        None,
        str,
        "A short name such as gemma3:4b, a Hub id, a folder or a llama2.c file. Default: $MLX_ENGINE_MODEL, or else "
        "llama3.2:3b on a GPU and smollm2:135m on the CPU.",
    )
    revision: str | None = _setting(None, str, "A branch, tag or commit on the Hub.")
    tokenizer: Any = _setting(None, str, "A Hub id, folder or file, in place of the model's own.")
    chat_template: Source | None = _setting(None, str, "A file, or Jinja text, in place of the model's own template.")
    quantize: int | None = _setting(None, int, "Bits to quantise a full-precision model to.", (2, 3, 4, 5, 6, 8))
    dtype: str | None = _setting(None, str, "float32, bfloat16 or float16.", ("float32", "bfloat16", "float16"))
    context_length: int | None = _setting(None, int, "A lower limit than the model's.")
    kv_budget: int | str | None = _setting(None, str, "Memory for all KV, such as 2GB.")
    kv_bits: int | None = _setting(None, int, "8 or 4: quantise the KV, for a longer context.", (8, 4))
    prefix_budget: int | str | None = _setting(None, str, "Memory for idle prefixes. Default: an eighth of RAM.")
    cache_dir: Source | None = _setting(None, str, "A folder in which prefixes outlive the process.")
    cache_dir_budget: int | str | None = _setting(None, str, "The most that the folder may hold. Default: 10GB.")
    max_running: int = _setting(16, int, "Requests that share a pass.")
    prefix_cache: bool = _setting(True, bool, "Resume from prompts that start the same way.", (True, False))
    speculate: bool = _setting(True, bool, "Check guesses at later tokens in the same pass.", (True, False))
    draft_model: Source | None = _setting(None, str, "A smaller model, or Gemma 4's assistant, to guess with.")
    wire_memory: bool = _setting(False, bool, "Lock the model in RAM (Metal).", (True, False))

    def __post_init__(self) -> None:
        for name, declared in self.__dataclass_fields__.items():
            value, choices = getattr(self, name), declared.metadata["choices"]
            if (
                choices
                and value is not declared.default
                and (value not in choices or type(value) is not type(choices[0]))
            ):
                raise InvalidRequestError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")
        check_number("max_running", self.max_running, int, 1, 256)
        if self.kv_bytes == 0:
            raise InvalidRequestError("kv_budget must be above 0.")
        for name in ("prefix_budget", "cache_dir"):
            if getattr(self, name) is not None and not self.prefix_cache:
                raise InvalidRequestError(f"A {name} is only for cached prefixes. Drop it, or prefix_cache=False.")
        if self.cache_dir is not None and not (isinstance(self.cache_dir, str | os.PathLike) and self.cache_dir):
            raise InvalidRequestError(f"cache_dir must be the path of a folder, not {self.cache_dir!r}.")
        if self.cache_dir_budget is not None and not (self.cache_dir and self.cache_dir_bytes):
            raise InvalidRequestError("cache_dir_budget must be above 0, and goes with a cache_dir.")
        _ = self.prefix_bytes
        if self.draft_model is not None and not self.speculate:
            raise InvalidRequestError("A draft_model is used only to speculate. Drop it, or speculate=False.")

    def for_another(self, model: Any) -> Self:
        """Only the settings that are about the machine carry over."""
        return type(self)(model, **{name: getattr(self, name) for name in _OF_THE_MACHINE})

    @property
    def kv_bytes(self) -> int | None:
        return _parse_size("kv_budget", self.kv_budget)

    @property
    def cache_dir_bytes(self) -> int:
        return _parse_size("cache_dir_budget", "10GB" if self.cache_dir_budget is None else self.cache_dir_budget) or 0

    @property
    def prefix_bytes(self) -> int | None:
        return _parse_size("prefix_budget", self.prefix_budget)


def _parse_size(name: str, size: int | str | None) -> int | None:
    """Bytes from a count, or from text such as "2GB" (powers of 1000) or "512MiB" (of 1024)."""
    if size is None:
        return None
    if not (match := _SIZE.fullmatch(str(size))):
        raise InvalidRequestError(f'{name} must be a number of bytes or text such as "2GB", not {size!r}.')
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
