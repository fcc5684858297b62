# For a GPU: the same with Muon, with which Inception v3 learns in far fewer epochs.
defaults: [long, _self_]
name: long_muon
epochs: 32
lr: 0.2
muon_lr: 0.04
warmup: 0.25
