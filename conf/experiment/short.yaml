# @package _global_
# A first look at a large model on a CPU.
model:
  width: 0.25
recipe:
  epochs: 1
  batch_size: 64
  lr: 0.05
replicates:
  count: 2
defense:
  members: 4
attack:
  images: 50
  clean_images: 1000
  queries: 100
