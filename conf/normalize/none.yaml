# What a network given by model._target_ expects to have been done to its input.
mean: null
std: null
