"""Which tokens run in the next pass, and who holds KV memory. No MLX."""
