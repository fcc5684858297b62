"""What replicates say about each weight and each prediction: standard errors, intervals, and their sources."""
