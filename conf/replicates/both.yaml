# Bootstrap and seed replicates: the defaults.
