# Bootstrap replicates that start from the base's initialisation.
kinds: [paired]
