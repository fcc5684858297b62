# TRADES, with the paper's radius and steps for CIFAR-10.
name: trades
epochs: 10
adversary: trades
eps: 8/255
pgd_steps: 10
