"""`python -m mlx_engine` is the `mlx-engine` command."""

from mlx_engine.cli.main import main

main()
