# For a GPU, on which it has never run: TRADES with weight perturbation and a moving average.
defaults: [trades, _self_]
name: long_robust
epochs: 60
batch_size: 512
lr: 0.4
shift: 4
pgd_steps: 5
beta: 5
awp: 0.005
ema: 0.995
