"""Constraints on a reply: GBNF, JSON Schema, regexes and choices, on llguidance. No MLX."""
