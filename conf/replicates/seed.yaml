# Each on all the data.
defaults: [both, _self_]
kinds: [seed]
