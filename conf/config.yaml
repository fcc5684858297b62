# Each setting is declared in the code beside its owner, and docs/settings.md lists them. A preset holds only differences.
defaults:
  - robustnets_defaults
  - _self_
  - data: cifar10
  - model: cnn
  - normalize: none
  - recipe: sgd
  - replicates: both
  - law: layer
  - defense: plain
  - attack: null
  - logger: csv
  - experiment: null
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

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
