# Adversarial training with PGD.
defaults: [fast_fgsm, _self_]
name: pgd
adversary: pgd
