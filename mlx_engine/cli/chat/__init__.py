"""`mlx-engine chat`."""
