"""From logits to tokens."""

import mlx_engine.device  # noqa: F401 - must come before MLX
