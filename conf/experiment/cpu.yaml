# @package _global_
# The replication for two cores: the CNN, and the large two at a quarter of their width.
defaults:
  - override /attack: strong

out: runs/cpu
replicates:
  count: 5
defense:
  fraction: 0.02
attack:
  queries: 200
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: cnn,vgg16_narrow,inception_v3_narrow
      attack.eps: 2/255,8/255
