# @package _global_
# The replication at full width, for a GPU.
defaults:
  - override /attack: strong

out: runs/full
recipe:
  epochs: 5
  batch_size: 512
  lr: 0.2
replicates:
  count: 20
defense:
  fraction: 0.02
attack:
  queries: 300
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: cnn,vgg16,inception_v3
      attack.eps: 2/255,8/255
