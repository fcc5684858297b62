# The same accuracy in fewer epochs: Muon for the convolutions, SGD for the rest.
defaults: [sgd, _self_]
name: fast
epochs: 2
lr: 0.05
muon_lr: 0.02
warmup: 0.05
shift: 0
