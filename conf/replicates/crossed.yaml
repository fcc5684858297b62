# Each of count resamples with each of count seeds.
kinds: [crossed]
