"""Loads a rank's share of the model, and checks that every rank has the same model."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace

from mlx_engine.device import Device
from mlx_engine.distributed.link import Link
from mlx_engine.distributed.sharding import shard
from mlx_engine.errors import EngineError, ModelLoadError, one_line
from mlx_engine.model.checkpoint import Checkpoint
from mlx_engine.model.loading import Network, load_network

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def load_share(
    link: Link, open_checkpoint: Callable[[], Checkpoint], device: Device, quantize: int | None, dtype: str | None
) -> tuple[Network, Device]:
    """The network, and this device with the memory of the smallest. A fault on one rank is raised on all."""
    try:
        checkpoint = open_checkpoint()
        if checkpoint.llama2c:
            raise ModelLoadError("A llama2.c file cannot be divided among ranks. Run it on one machine.")
        network = load_network(checkpoint, device, quantize, dtype, lambda model: shard(model, link.group))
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
    return network, replace(device, memory=min(other["memory"] for other in reports))


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Fine-tunes share a config and a size, so the weights are sampled too."""
    digest = hashlib.sha256(json.dumps(checkpoint.architecture.raw, sort_keys=True).encode())
    for path in checkpoint.files.weight_paths:
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(path.stat().st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:12]
