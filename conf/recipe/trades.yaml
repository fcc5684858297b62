# TRADES, with the paper's radius and steps for CIFAR-10.
name: trades
epochs: 10
adversary: trades
eps: auto
pgd_steps: 10
validation: auto
