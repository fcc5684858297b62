# Adversarial training with one FGSM step from a random start.
defaults: [sgd, _self_]
name: fast_fgsm
epochs: 10
adversary: fgsm
eps: 8/255
guard: true
