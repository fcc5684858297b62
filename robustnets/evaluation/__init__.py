"""Threats, scoring and checks."""
