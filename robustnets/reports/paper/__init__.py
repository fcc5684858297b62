"""The table that a paper prints: a row for each model, a column for each eps, and a methods paragraph."""
