"""Reasoning and tool calls: how a model is told of tools, held to them, and read. No MLX."""
