# Every verb shares these settings; docs/settings.md describes each.
defaults:
  - _self_
  - data: cifar10
  - model: cnn
  - normalize: none
  - recipe: sgd
  - replicates: both
  - law: layer
  - defense: plain
  - attack: standard
  - logger: csv
  - experiment: null
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

out: runs
seed: 0
device: auto
precision: auto
checkpoint: null
against: null
dry_run: false

hydra:
  job:
    name: robustnets
    chdir: false
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}/logs/sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: .
