# A share of the data without replacement: the control for a bootstrap's lost examples.
kinds: [subsample]
