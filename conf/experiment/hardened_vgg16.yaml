# @package _global_
# The hardened defense on VGG16, for a GPU.
defaults:
  - override /model: vgg16
  - override /recipe: fast
  - override /defense: hardened

recipe:
  batch_size: 512
  shift: 3
  pgd_steps: 3
law:
  source: base
defense:
  adversary: pgd
  rate: 0.25
  epochs: 22
attack:
  images: 1000
  threats: [transfer, graybox, whitebox]
