"""Data sets, decoded once and held in memory."""
