"""GBNF, matched exactly as llama.cpp matches it."""
