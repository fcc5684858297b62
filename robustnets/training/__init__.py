"""Recipes and Lightning modules; the only code that knows Lightning."""
