# Adversarial training with the draws on.
name: hardened
fraction: 0.005
shift: 2
mirror: true
epochs: 20
rate: 1
adversary: fgsm
eps: 8/255
