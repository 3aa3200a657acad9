"""The list of rows, and the machine that they ran on."""

import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version

from mlx_engine.bench import batched, constrained, drafts, overheads, single
from mlx_engine.bench.contest import Arena
from mlx_engine.bench.results import Result

GROUPS: dict[str, Callable[[Arena], Iterator[Result]]] = {
    "decode": single.decode,
    "prefill": single.prefill,
    "host-bound": single.host_bound,
    "editing": drafts.editing,
    "extraction": drafts.extraction,
    "sampling": overheads.sampling,
    "startup": overheads.startup,
    "batch": batched.batch,
    "host-bound-batch": batched.host_bound,
    "prefix": batched.prefix,
    "masks": constrained.masks,
    "constrained": constrained.decode,
}


def describe_machine(arena: Arena) -> dict[str, str]:
    return {
        "model": arena.name,
        "chip": arena.device.name,
        "back end": "GPU" if arena.device.is_gpu else "CPU",
        "system": platform.platform(terse=True),
        "python": platform.python_version(),
        **{package: version(package) for package in ("mlx-engine", "mlx", "mlx-lm")},
    }
