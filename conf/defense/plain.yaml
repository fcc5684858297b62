# The source's defense. The other presets change its settings.
name: plain
base: 0
members: 10
combine: mean

# What a draw changes.
layers: 1
fraction: 0.05
biases: false
rescale: false
weight_noise: 0
input_noise: 0
shift: 0
mirror: false

# Further training of the base, with the draws on.
epochs: 0
rate: 0.5
adversary: null
eps: 2/255

# Tuning.
search: all
budget: 0.01
images: 500
clean_images: 5000
