# All the data, with Dirichlet weights on the examples.
defaults: [both, _self_]
kinds: [bayesian]
