# Each on a resample with replacement.
kinds: [bootstrap]
