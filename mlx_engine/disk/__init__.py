"""Prefixes in a folder, where they outlive the process."""
