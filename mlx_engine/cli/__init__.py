"""The `mlx-engine` command."""
