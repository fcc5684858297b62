# One law for each tensor: the defaults.
