"""Families, fitting laws to weights, and comparing groups of replicates."""
