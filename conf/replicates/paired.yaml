# Bootstrap replicates that start from the base's initialisation.
defaults: [both, _self_]
kinds: [paired]
