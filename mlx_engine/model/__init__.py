"""The network: its configuration, weights, attention and KV buffers."""

import mlx_engine.device  # noqa: F401 - must come before MLX
