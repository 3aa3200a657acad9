"""Chooses the file that a tokenizer comes from, and reads it as a tokenizer.json."""

import json
from typing import Any, NamedTuple

from mlx_engine.errors import ModelLoadError
from mlx_engine.files import ModelFiles
from mlx_engine.text import scored

FILENAMES = ("tokenizer.json", "tokenizer.model", "tokenizer.bin")


class TokenizerSource(NamedTuple):
    json_text: str
    spec: dict[str, Any]
    config: dict[str, Any]  # tokenizer_config.json


def tokenizer_filename(files: ModelFiles) -> str:
    return files.file or next((name for name in FILENAMES if (files.folder / name).exists()), FILENAMES[0])


def read_tokenizer(files: ModelFiles, filename: str) -> TokenizerSource:
    is_llama2c = not filename.endswith((".json", ".model"))
    config = scored.LLAMA2C_CONFIG if is_llama2c else files.read_json("tokenizer_config.json", optional=True)
    if filename.endswith(".json"):
        text = files.read_text(filename)
        return TokenizerSource(text, files.parse_json(filename, text), config)
    path = files.folder / filename
    if path.stat().st_size > 64 * 2**20:
        raise ModelLoadError(f"{path} is far too large for a tokenizer. Check the path.")
    if is_llama2c:
        spec = scored.read_llama2c(path.read_bytes())
    else:
        spec, defaults = scored.read_sentencepiece(path.read_bytes(), config)
        config = defaults | config
    return TokenizerSource(json.dumps(spec), spec, config)
