"""Finished results as tables, figures and one HTML page."""
