# The thesis's defense: the defaults.
