# @package _global_
# The replication at full width, for a GPU.
defaults:
  - override /recipe: converged

out: runs/full
replicates:
  count: 10
defense:
  fraction: 0.02
attack:
  images: 1000
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: cnn,vgg16,inception_v3
      attack.eps: 2/255,8/255
