# The same as strong, as the adaptive attack runs until it has converged.
defaults: [strong, _self_]
