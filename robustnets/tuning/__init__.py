"""Training a base further with its draws, and searching for a defense within a budget."""
