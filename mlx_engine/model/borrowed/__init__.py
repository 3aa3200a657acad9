"""Runs a type that our decoder lacks: mlx-lm's own model, one sequence a call, on mlx-lm's own caches.

`config` repairs what mlx-lm would misread, `weights` finds out what state the model keeps, and `network` runs it.
"""
