# Adversarial training with one FGSM step from a random start.
name: fast_fgsm
epochs: 10
adversary: fgsm
eps: auto
guard: true
validation: auto
