"""Guesses at the next tokens, and whether checking them pays. No MLX."""
