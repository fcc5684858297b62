# The same accuracy in fewer epochs: Muon for the convolutions, SGD for the rest.
name: fast
epochs: 3
batch_size: 256
lr: 0.2
muon_lr: 0.08
warmup: 0.25
shift: 0
