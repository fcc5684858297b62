# Gaussian noise on the images, for certificates at the same sigma.
name: gaussian
epochs: 10
sigma: 0.25
