# Each on all the data.
kinds: [seed]
