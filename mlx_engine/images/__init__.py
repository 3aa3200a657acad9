"""From an image file to the pixels and the prompt text that a model takes. No MLX."""
