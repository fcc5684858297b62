# @package _global_
# The replication for a CPU: the CNN, and the large two at a quarter of their width.
defaults:
  - override /recipe: converged

out: runs/cpu
replicates:
  count: 10
defense:
  fraction: 0.02
attack:
  images: 500
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: cnn,vgg16_narrow,inception_v3_narrow
      attack.eps: 2/255,8/255
