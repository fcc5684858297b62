# Each of count resamples with each of count seeds.
defaults: [both, _self_]
kinds: [crossed]
