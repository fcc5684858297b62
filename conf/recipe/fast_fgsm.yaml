# Adversarial training with one FGSM step from a random start.
name: fast_fgsm
epochs: 10
adversary: fgsm
eps: 8/255
guard: true
