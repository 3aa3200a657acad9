"""Constraints on a reply: GBNF, JSON Schema, regexes and choices. No MLX."""
