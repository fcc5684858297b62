"""Atomic files, format versions, and reading checkpoints."""
