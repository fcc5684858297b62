"""Draws, the random ensemble, and its file."""
