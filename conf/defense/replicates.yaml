# A baseline: the mean of `members` seed replicates, with no draws.
name: replicates
fraction: 0
