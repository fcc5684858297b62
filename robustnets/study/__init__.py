"""The study's steps in order, and what is reused."""
