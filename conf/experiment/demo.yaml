# @package _global_
# The whole study on scikit-learn's digits, offline, in about a minute.
defaults:
  - override /data: digits
  - override /attack: standard

out: runs/demo
model:
  width: 0.25
recipe:
  epochs: 6
  batch_size: 64
defense:
  members: 4
attack:
  eps: 16/255
  draws: 8
  images: 50
  queries: 200
