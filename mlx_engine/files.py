"""Finds a model's files, in a folder or on the Hugging Face Hub, and reads its JSON."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from mlx_engine.errors import ModelLoadError, one_line

# Named one by one, so that no code is ever fetched.
_METADATA = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
]
_WEIGHTS = "model*.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD = re.compile(r"model-([0-9]+)-of-([0-9]{1,5})\.safetensors")


@dataclass(frozen=True)
class ModelFiles:
    """A folder that holds at least a model's small files. `weights` fetches the rest."""

    name: str
    folder: Path
    from_hub: bool = False

    @classmethod
    def locate(cls, source: str | os.PathLike[str], revision: str | None = None, needs: str = "config.json") -> Self:
        name = os.fspath(source)
        path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises on an unknown user
        if name and os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on an over-long name
            if revision is not None:
                raise ModelLoadError(f"{name} is a folder, so it has no revision {revision!r}. Leave it out.")
            return cls(name, path)
        if isinstance(source, str) and _HUB_ID.fullmatch(name):
            return cls(name, _snapshot(name, revision, _METADATA, lambda at: (at / needs).exists()), True)
        raise ModelLoadError(
            f"There is no folder {name!r}. Give the folder that holds {needs}, or a Hub id (owner/name)."
        )

    def read_text(self, filename: str) -> str:
        try:
            return (self.folder / filename).read_text("utf-8-sig")
        except FileNotFoundError:
            raise ModelLoadError(
                f"{self.name} has no {filename}. Use a model in the Hugging Face or MLX format (not GGUF)."
            ) from None
        except (OSError, ValueError) as error:
            raise self.damaged(filename, error) from error

    def read_json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not (self.folder / filename).exists():
            return {}
        return self.parse_json(filename, self.read_text(filename))

    def parse_json(self, filename: str, text: str) -> dict[str, Any]:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(filename, error) from error
        if not isinstance(value, dict):
            raise self.damaged(filename, ValueError("it is not a JSON object"))
        return value

    def weights(self) -> set[str]:
        """Fetches the weights if need be, checks that every file is whole, and gives the tensors' names."""
        if self.from_hub:
            # A snapshot's folder is named after its commit, which keeps weights and config together.
            _snapshot(self.name, self.folder.name, [_WEIGHTS], lambda at: not _missing_weights(at))
        if missing := _missing_weights(self.folder):
            raise ModelLoadError(
                f"{self.name} lacks {missing}. Download the model again; its weights must be safetensors."
            )
        names: set[str] = set()
        for path in sorted(self.folder.glob(_WEIGHTS)):
            try:
                with safe_open(path, "numpy") as shard:
                    held = set(shard.keys())
            except (SafetensorError, OSError) as error:
                raise self.damaged(path.name, error) from error
            if repeated := held & names:
                raise ModelLoadError(
                    f"{self.name} holds {min(repeated)} in {path.name} and in another file. Remove the stale one."
                )
            names |= held
        return names

    def damaged(self, filename: str, cause: Exception) -> ModelLoadError:
        cure = f"Run `hf download {self.name} --force-download`" if self.from_hub else "Download it again"
        return ModelLoadError(f"{self.folder / filename} is truncated or damaged ({one_line(cause)}). {cure}.")


def _missing_weights(folder: Path) -> str | None:
    # Shards are counted by their names: converted repositories often keep the original's stale index.
    present = {path.name for path in folder.glob(_WEIGHTS)}
    for name in sorted(present):
        if shard := _SHARD.fullmatch(name):
            for number in range(1, int(shard[2]) + 1):
                sibling = f"model-{number:0{len(shard[1])}}-of-{shard[2]}.safetensors"
                if sibling not in present:
                    return sibling
    return None if present else "model.safetensors"


def _snapshot(repo: str, revision: str | None, patterns: list[str], suffices: Callable[[Path], bool]) -> Path:
    """The cached snapshot if it is complete, with no network; otherwise a download."""

    def fetch(local: bool) -> Path:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, local_files_only=local))

    try:
        try:
            if suffices(cached := fetch(local=True)):
                return cached
        except hub_errors.LocalEntryNotFoundError:
            pass
        return fetch(local=False)
    except Exception as error:  # the Hub client lets its HTTP library's errors through
        raise ModelLoadError(_explain(error, repo, revision)) from error


def _explain(error: BaseException, repo: str, revision: str | None) -> str:
    not_cached = isinstance(error, hub_errors.LocalEntryNotFoundError)
    if not_cached and error.__cause__:
        error = error.__cause__
    if isinstance(error, hub_errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run `hf auth login`."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}. Name a branch, a tag or a full commit hash."
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return (
            f"{repo} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        )
    if isinstance(error, hub_errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return (
            f"The Hub refused access to {repo} (HTTP {error.response.status_code}). Check the spelling; "
            "for a gated or private model, run `hf auth login`."
        )
    if not_cached:
        return (
            f"{repo} is not fully cached and the Hub cannot be reached. Go online once "
            "(with HF_HUB_OFFLINE unset), or give a folder."
        )
    return f"Downloading {repo} failed ({one_line(error)}). Check the connection and the disk, then try again."
