# For a figure to publish: the strong attacks, and a white-box one with about eight times the gradients.
defaults: [strong, _self_]
names: [adaptive, adaptive_long, adaptive_query, square]
