"""Text in and out: the tokenizer, chat templates and streaming. No MLX."""
