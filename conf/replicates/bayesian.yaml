# All the data, with Dirichlet weights on the examples.
kinds: [bayesian]
