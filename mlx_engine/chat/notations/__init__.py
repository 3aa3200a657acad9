"""The ways of writing a call's arguments that are not JSON. Each has rules for its mask, and a reader.

They are slow to import, so a format imports its own only when a request has tools.
"""
