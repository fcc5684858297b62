# Each on a resample with replacement.
defaults: [both, _self_]
kinds: [bootstrap]
