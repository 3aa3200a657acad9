"""`mlx-engine batch`."""
