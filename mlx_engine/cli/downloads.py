"""`mlx-engine pull` and `mlx-engine rm`."""

import shutil
import sys

import typer
from huggingface_hub import constants, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from mlx_engine import hub, names
from mlx_engine.cli.terminal import note
from mlx_engine.errors import InvalidRequestError
from mlx_engine.stats import format_size


def pull(model: str, revision: str | None) -> None:
    from mlx_engine.model.checkpoint import Checkpoint  # it brings in MLX

    before = hub.cached(names.expanded(model))
    files = hub.ModelFiles.latest(model, revision)
    if (files.folder / hub.ADAPTER_CONFIG).exists():
        hub.ModelFiles.of_adapter(files)
    else:
        Checkpoint.of(files, may_be_assistant=True).fetch_weights()
    state = "was up to date" if before and before.folder == files.folder else "is updated" if before else "is ready"
    note(f"{files.name} {state}.")


def remove(model: str, is_sure: bool) -> None:
    name = names.expanded(model)
    try:
        cache = scan_cache_dir(constants.HF_HUB_CACHE)
        repos = {repo.repo_id: repo for repo in cache.repos if repo.repo_type == "model"}
    except CacheNotFound:
        repos = {}
    if name not in repos:
        raise InvalidRequestError(f"{name} is not in the Hub cache.{names.suggestion(name, list(repos))}")
    size = format_size(repos[name].size_on_disk)
    if not (is_sure or sys.stdin.isatty()):
        raise InvalidRequestError(f"Add --yes to delete {name} ({size}) without being asked.")
    if not is_sure:
        typer.confirm(
            f"Delete {name} ({size})? Other programs that use the Hub cache lose it too.", abort=True, err=True
        )
    shutil.rmtree(repos[name].repo_path)
    note(f"Deleted {name}, which frees {size}.")
