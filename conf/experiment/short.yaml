# @package _global_
# A first look at a large model on a CPU.
defaults:
  - override /recipe: fast
  - override /attack: standard

data:
  train_images: 15000
model:
  width: 0.25
recipe:
  epochs: 1
  batch_size: 64
  lr: 0.05
  muon_lr: 0.02
  warmup: 0.05
replicates:
  count: 2
defense:
  members: 4
attack:
  images: 30
  clean_images: 1000
  steps: 5
  queries: 100
  draws: 6
