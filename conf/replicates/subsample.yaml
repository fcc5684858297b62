# A share of the data without replacement: the control for a bootstrap's lost examples.
defaults: [both, _self_]
kinds: [subsample]
