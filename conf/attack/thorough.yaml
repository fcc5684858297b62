# For a figure to publish: the strong attacks, and a white-box one with ten times the gradients.
defaults: [strong, _self_]
names: [adaptive, adaptive_long, adaptive_query, square]
