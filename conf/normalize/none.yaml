# The network takes images in [0, 1] as they are: the defaults.
