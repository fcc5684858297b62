"""A cache over the library: the steps in order, and what is reused."""
