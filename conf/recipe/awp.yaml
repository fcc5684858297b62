# PGD with adversarial weight perturbation, at the paper's size.
defaults: [pgd, _self_]
name: awp
awp: 0.01
