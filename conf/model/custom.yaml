# Your own network. Any other key under model is an argument of the target.
_target_: null
