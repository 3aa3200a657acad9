"""The benchmark: this engine beside mlx-lm, in one process."""

import mlx_engine.model.upstream  # noqa: F401 - MLX and mlx-lm must first be imported our way
