"""Loads a rank's share of the model, and checks that every rank has the same model."""

import hashlib
import json
from dataclasses import replace
from typing import NamedTuple

from mlx_engine.device import Device
from mlx_engine.distributed.link import Link
from mlx_engine.distributed.sharding import shard
from mlx_engine.errors import EngineError, ModelLoadError, one_line
from mlx_engine.model.checkpoint import Checkpoint
from mlx_engine.model.config import Architecture
from mlx_engine.model.loading import Network, load_network

_SAMPLES, _SAMPLE_BYTES = 64, 4096


class ShareRequest(NamedTuple):
    """What rank 0 asks every rank to load."""

    model: str
    revision: str | None
    quantize: int | None
    dtype: str | None
    wire_memory: bool


def load_share(link: Link, request: ShareRequest, device: Device) -> tuple[Network, Architecture, Device]:
    """The device that it gives has the memory of the smallest. A fault on one rank is raised on all."""
    try:
        device.prepare(request.wire_memory)
        checkpoint = Checkpoint.open(request.model, request.revision)
        if checkpoint.llama2c:
            raise ModelLoadError("A llama2.c file cannot be divided among ranks. Run it on one machine.")
        network = load_network(
            checkpoint, device, request.quantize, request.dtype, lambda model: shard(model, link.group)
        )
        model = f"{_fingerprint(checkpoint)} ({network.weight_bytes} bytes of {network.dtype})"
        report = {"model": model, "memory": device.memory}
    except EngineError as error:
        report = {"error": one_line(error)}
    with link.guarded():
        reports = link.gather(report)
    for rank, other in enumerate(reports):
        if "error" in other:
            raise ModelLoadError(f"On rank {rank}: {other['error']}")
    for rank, other in enumerate(reports):
        if other["model"] != reports[0]["model"]:
            raise ModelLoadError(
                f"Rank {rank} has the model {other['model']}, and rank 0 has {reports[0]['model']}. "
                "Give every machine the same files."
            )
    return network, checkpoint.architecture, replace(device, memory=min(other["memory"] for other in reports))


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Fine-tunes share a config and a size, so the weights are sampled too."""
    digest = hashlib.sha256(json.dumps(checkpoint.architecture.raw, sort_keys=True).encode())
    for path in checkpoint.files.weight_paths:
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(path.stat().st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
