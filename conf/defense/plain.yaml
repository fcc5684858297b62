# The source's defense: the defaults.
