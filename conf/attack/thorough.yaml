# An older name for strong.
defaults: [strong, _self_]
