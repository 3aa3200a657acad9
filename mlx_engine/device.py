"""All that differs between Metal and the CPU. Import it before MLX, so that OpenBLAS is found."""

import contextlib
import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from typing import Any, Self

from mlx_engine.errors import ModelLoadError

if sys.platform == "darwin" and platform.machine() != "arm64":
    raise ModelLoadError(
        "MLX needs Apple Silicon, and this Python is built for Intel. On an M-series Mac, install an "
        "arm64 Python; on an Intel Mac, use llama.cpp."
    )
if sys.platform == "linux":
    # MLX's Linux wheel carries a reference BLAS, about 20 times slower at prefill.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)

import mlx.core as mx

_GPU_MODEL = "mlx-community/Llama-3.2-3B-Instruct-4bit"
_CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FUSED_HEAD_SIZES = (64, 80, 128)


@dataclass(frozen=True)
class Device:
    name: str
    is_gpu: bool
    memory: int  # the bytes that the engine may use in all

    @classmethod
    def detect(cls) -> Self:
        return cls.from_info(mx.device_info(), mx.default_device() == mx.gpu)

    @classmethod
    def from_info(cls, info: dict[str, Any], is_gpu: bool) -> Self:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        memory = info.get("max_recommended_working_set_size", physical * 3 // 4)
        return cls(info.get("device_name", platform.machine()), is_gpu, memory)

    @property
    def default_model(self) -> str:
        return _GPU_MODEL if self.is_gpu else _CPU_MODEL

    @property
    def default_dtype(self) -> str | None:
        """None keeps the checkpoint's: most models overflow float16, and the CPU is slow at 16 bits."""
        return None if self.is_gpu else "float32"

    @property
    def scratch_bytes(self) -> int:
        """Set aside for the activations of one pass."""
        return min(self.memory // 10, 2 * 10**9)

    @property
    def cache_bytes(self) -> int:
        """Freed buffers that MLX may keep. Left alone, it keeps up to 95% of RAM."""
        return min(self.memory // 20, 10**9)

    def room_for_kv(self, weight_bytes: int) -> int:
        return self.memory - weight_bytes - self.scratch_bytes - self.cache_bytes

    def fuses_attention(self, head_size: int) -> bool:
        """Whether prefill attention runs without allocating heads x chunk x context scores."""
        return self.is_gpu and head_size in _FUSED_HEAD_SIZES

    def prepare(self, wire_memory: bool) -> None:
        mx.set_cache_limit(self.cache_bytes)
        mx.set_memory_limit(self.memory)  # past it, MLX waits for queued work before it allocates more
        if wire_memory:  # never by default: wiring under concurrent load has panicked macOS
            if not self.is_gpu:
                raise ModelLoadError("wire_memory needs Metal, and MLX is running on the CPU. Leave it out.")
            mx.set_wired_limit(self.memory)
